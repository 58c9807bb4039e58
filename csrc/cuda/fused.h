// What the generated kernel of a fused program calls (torch_linalg_ext/_fuse/gpu/). A thread runs
// one item.
#pragma once

#include "algorithms/narrow_floats.h"
#include "cuda/in_thread.h"

// The time to compile grows faster than the text, so a loop stays a loop.
#define FUSED_LOOP _Pragma("unroll 1")

namespace fused {

// Each rounds by itself, so the compiler cannot merge a product into a sum.
// clang-format off
TLE_OP float add(float x, float y) { return __fadd_rn(x, y); }
TLE_OP float sub(float x, float y) { return __fsub_rn(x, y); }
TLE_OP float mul(float x, float y) { return __fmul_rn(x, y); }
TLE_OP double add(double x, double y) { return __dadd_rn(x, y); }
TLE_OP double sub(double x, double y) { return __dsub_rn(x, y); }
TLE_OP double mul(double x, double y) { return __dmul_rn(x, y); }
TLE_OP float mad(float x, float y, float sum) { return __fmaf_rn(x, y, sum); }
TLE_OP double mad(double x, double y, double sum) { return __fma_rn(x, y, sum); }

// Integers wrap around. Division by zero gives zero; the program reports it.
template <class I> TLE_OP I add(I x, I y) { return I(uint64_t(x) + uint64_t(y)); }
template <class I> TLE_OP I sub(I x, I y) { return I(uint64_t(x) - uint64_t(y)); }
template <class I> TLE_OP I mul(I x, I y) { return I(uint64_t(x) * uint64_t(y)); }
template <class I> TLE_OP I quotient(I x, I y) { return y == 0 ? 0 : int64_t(y) == -1 ? sub(I(0), x) : I(x / y); }
template <class I> TLE_OP I rest(I x, I y) { return y == 0 || int64_t(y) == -1 ? 0 : I(x % y); }

template <class T> TLE_OP T larger(T x, T y) { return x != x || x > y ? x : y; }
template <class T> TLE_OP T smaller(T x, T y) { return x != x || x < y ? x : y; }

// Whether a word lies in a buffer; and that word, or else the first.
TLE_OP bool within(int64_t word, int64_t words) { return uint64_t(word) < uint64_t(words); }
TLE_OP int64_t kept_within(int64_t word, int64_t words) { return within(word, words) ? word : 0; }

TLE_OP int64_t threads() { return gridDim.x * int64_t(blockDim.x); }
template <class T> TLE_OP T& at(char* memory, int64_t bytes) { return *reinterpret_cast<T*>(memory + bytes); }
// clang-format on

TLE_OP void add_to_integer(double* total, int64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(total), static_cast<unsigned long long>(term));
}

// The items of this thread's warp. Threads past the end of the batch repeat its last item.
struct Items {
  int lane = threadIdx.x & 31;
  int64_t first = blockIdx.x * int64_t(blockDim.x) + threadIdx.x - lane;
  int count;
  bool exists = lane < count;
  int64_t own = first + (exists ? lane : count - 1);

  TLE_OP explicit Items(int64_t total) : count(int(total - first < 32 ? total - first : 32)) {}

  // This thread's part of a buffer of scratch, whose words are threads() apart.
  template <class T>
  TLE_OP T* column(char* scratch, int64_t bytes_before) const {
    return &at<T>(scratch, bytes_before * threads()) + first + lane;
  }

  // A dense tensor passes through shared memory, so that neighbours touch neighbouring addresses.
  // An item's share of that memory is odd, which avoids bank conflicts.
  template <int kWords, class S, class Move>
  TLE_OP void for_each_staged(S* staging, Move move) const {
    const auto visit = [&](unsigned e) {
      move(first * kWords + e, staging[kWords % 2 ? e : e + e / kWords]);
    };
    if (count == 32) {
      TLE_UNROLL for (int turn = 0; turn < kWords; ++turn) visit(lane + 32 * turn);
    } else {
      FUSED_LOOP for (int e = lane; e < count * kWords; e += 32) visit(e);
    }
  }

  template <int kWords, class S>
  TLE_OP void load(S (&words)[kWords], const S* __restrict__ tensor, void* memory) const {
    S* const staging = static_cast<S*>(memory);
    for_each_staged<kWords>(staging, [&](int64_t at, S& staged) { staged = tensor[at]; });
    __syncwarp();
    TLE_UNROLL for (int e = 0; e < kWords; ++e) words[e] =
        staging[int(own - first) * (kWords | 1) + e];
    __syncwarp();
  }

  template <int kWords, class S>
  TLE_OP void store(const S (&words)[kWords], S* __restrict__ tensor, void* memory) const {
    S* const staging = static_cast<S*>(memory);
    TLE_UNROLL for (int e = 0; e < kWords; ++e) staging[lane * (kWords | 1) + e] = words[e];
    __syncwarp();
    for_each_staged<kWords>(staging, [&](int64_t at, S& staged) { tensor[at] = staged; });
    __syncwarp();
  }

  // Adds the warp's terms, in a fixed order, to a sum that is this warp's alone. All its threads
  // call it.
  template <class S>
  TLE_OP void add_up(double& sum, S term) const {
    term = exists ? term : S(0);
    TLE_UNROLL for (int distance = 16; distance > 0; distance /= 2) {
      term = add(term, __shfl_xor_sync(~0u, term, distance));
    }
    if (lane == 0) sum += term;
  }
};

}  // namespace fused
