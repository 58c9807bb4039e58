// The Device (cuda/drivers.h) that is a GPU.
#pragma once

#include "cuda/drivers.h"
#include "cuda/warp.h"

namespace tle {

inline constexpr int kBlockThreads = 128;
inline constexpr int kFreeSharedBytes = 48 * 1024;  // what a block may use without asking

template <class S>
__device__ S* shared_memory() {
  extern __shared__ double shared[];
  return reinterpret_cast<S*>(shared);
}

template <class Runner>
__global__ void __launch_bounds__(kBlockThreads)
    warp_kernel(const __grid_constant__ Launch launch, int words) {
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;
  for (int64_t first = (int64_t(blockIdx.x) * warps + warp) * Runner::kMatrices;
       first < launch.batch.count; first += int64_t(gridDim.x) * warps * Runner::kMatrices) {
    Runner::run(WholeWarp(), shared_memory<typename Runner::S>() + warp * words, launch, first);
  }
}

template <template <class> class Kernel, class T>
__global__ void __launch_bounds__(kBlockThreads)
    team_kernel(const __grid_constant__ Launch launch, int words, int team_size, Chosen chosen) {
  const int teams = blockDim.x / team_size, team = threadIdx.x / team_size;
  for (int64_t index = int64_t(blockIdx.x) * teams + team; index < launch.batch.count;
       index += int64_t(gridDim.x) * teams) {
    run_if_chosen<Kernel, T>(chosen, WarpTeam(team_size), shared_memory<Real<T>>() + team * words,
                             launch, index);
  }
}

struct Cuda {
  template <class Runner>
  static void by_warp(const Launch& launch, const Executor& executor) {
    const int words = Runner::shared_words(launch.layout);
    const Group warp{kWarp, Runner::kMatrices, words * int(sizeof(typename Runner::S))};
    start(warp_kernel<Runner>, warp, executor, launch, words);
  }

  template <template <class> class Kernel, class T>
  static void by_team(int team_size, Chosen chosen, const Launch& launch,
                      const Executor& executor) {
    const int words = team_words(launch.layout, team_size);
    const Group team{team_size, 1, words * int(sizeof(Real<T>))};
    start(team_kernel<Kernel, T>, team, executor, launch, words, team_size, chosen);
  }

 private:
  // The threads that share a workspace, and how many matrices they take at a time.
  struct Group {
    int threads, matrices, bytes;
  };

  template <class... Arguments>
  static void start(void (*kernel)(Launch, Arguments...), Group group, const Executor& executor,
                    const Launch& launch, Arguments... arguments) {
    int groups = kBlockThreads / group.threads;
    while (groups > 1 && groups * group.bytes > kFreeSharedBytes / 2) groups /= 2;
    if (group.bytes > kFreeSharedBytes) {
      // Always the same limit, so that concurrent launches cannot lower it for each other. Every
      // supported GPU has this much, and the plan takes no problem that needs more.
      check_cuda(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxTeamBytes));
    }
    kernel<<<blocks_for(launch.batch.count, groups * group.matrices), groups * group.threads,
             groups * group.bytes, cudaStream_t(executor.stream)>>>(launch, arguments...);
    check_cuda(cudaGetLastError());
  }
};

}  // namespace tle
