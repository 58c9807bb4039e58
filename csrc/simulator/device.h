// What NVRTC gives every program, for the host's compiler (_cuda/simulator.py). As under NVRTC,
// there is no standard library.
#pragma once

#include "simulator/machine.h"

#define __CUDACC__
#define __CUDACC_RTC__
#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
// Nothing else is thread-local, so the simulator can find all of a module's shared memory.
#define __shared__ thread_local

using size_t = decltype(sizeof 0);
#define memcpy __builtin_memcpy
#define memset __builtin_memset

namespace tle {

// The one `extern __shared__` array, which cuda/warp.h declares.
alignas(
    16) thread_local double dynamic_shared[(simulator::kMostSharedBytes + simulator::kGuardBytes) /
                                           8];

namespace simulator {

static const Machine* machine;

static void* attach(const Machine* given) {
  machine = given;
  return dynamic_shared;
}

template <class Argument>
Argument argument_of(void (*)(Argument));

template <auto kKernel>
constexpr Kernel describe(int most_threads = 1024, int = 0) {
  using Argument = decltype(argument_of(kKernel));
  static_assert(sizeof(Argument) <= 4096, "a kernel's parameters take at most 4 KB");
  return {[](const void* argument) { kKernel(*static_cast<const Argument*>(argument)); }, attach,
          sizeof(Argument), most_threads, __CUDA_ARCH__ / 10};
}

inline int lane() { return machine->thread.x % 32; }

inline int first_lane(int width) { return lane() / width * width; }

// A lane that takes no part has no value. All ones is a NaN.
template <class V>
V shuffle(unsigned mask, V value, int source) {
  static_assert(sizeof(V) == 4 || sizeof(V) == 8);
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  const Offers& offers = *machine->meet(Meeting::kShuffle, mask, bits);
  bits = offers.lanes >> source & 1 ? offers.values[source] : ~0ull;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned vote(unsigned mask, bool condition) {
  const Offers& offers = *machine->meet(Meeting::kVote, mask, condition);
  unsigned votes = 0;
  for (int i = 0; i < 32; ++i) votes |= unsigned(offers.values[i] & 1) << i;
  return votes & offers.lanes;
}

}  // namespace simulator
}  // namespace tle

#define TLE_SIMULATE(name, ...)                      \
  extern "C" __attribute__((visibility("default")))  \
  const ::tle::simulator::Kernel tle_kernel_##name = \
      ::tle::simulator::describe<name>(__VA_ARGS__);

#define threadIdx (::tle::simulator::machine->thread)
#define blockIdx (::tle::simulator::machine->block)
#define blockDim (::tle::simulator::machine->block_size)
#define gridDim (::tle::simulator::machine->grid_size)
inline constexpr int warpSize = 32;

inline void __syncthreads() {
  tle::simulator::machine->meet(tle::simulator::Meeting::kSyncThreads, 0, 0);
}
inline void __syncwarp(unsigned mask = ~0u) {
  tle::simulator::machine->meet(tle::simulator::Meeting::kSyncWarp, mask, 0);
}
inline void __threadfence() {}
inline void __trap() { tle::simulator::machine->fault("the kernel trapped"); }

inline unsigned __ballot_sync(unsigned mask, int condition) {
  return tle::simulator::vote(mask, condition);
}
inline int __any_sync(unsigned mask, int condition) {
  return tle::simulator::vote(mask, condition) != 0;
}
inline int __all_sync(unsigned mask, int condition) {
  return tle::simulator::vote(mask, !condition) == 0;
}

template <class V>
V __shfl_sync(unsigned mask, V value, int source, int width = 32) {
  using namespace tle::simulator;
  return shuffle(mask, value, first_lane(width) + (source & (width - 1)));
}

template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance, int width = 32) {
  using namespace tle::simulator;
  const int source = lane() ^ distance;
  return shuffle(mask, value, source < first_lane(width) + width ? source : lane());
}

template <class V>
V __shfl_down_sync(unsigned mask, V value, unsigned distance, int width = 32) {
  using namespace tle::simulator;
  const int source = lane() + distance;
  return shuffle(mask, value, source < first_lane(width) + width ? source : lane());
}

// One thread runs at a time.
#define TLE_ATOMIC(name, V, result)    \
  inline V name(V* address, V value) { \
    const V old = *address;            \
    *address = result;                 \
    return old;                        \
  }
#define TLE_INTEGER_ATOMICS(V)                        \
  TLE_ATOMIC(atomicAdd, V, old + value)               \
  TLE_ATOMIC(atomicOr, V, old | value)                \
  TLE_ATOMIC(atomicMin, V, old < value ? old : value) \
  TLE_ATOMIC(atomicMax, V, old > value ? old : value)
TLE_ATOMIC(atomicAdd, float, old + value)
TLE_ATOMIC(atomicAdd, double, old + value)
TLE_INTEGER_ATOMICS(int)
TLE_INTEGER_ATOMICS(unsigned)
TLE_INTEGER_ATOMICS(unsigned long long)

#include "simulator/math.h"
