// What the threads of a warp do together.
#pragma once

#include "core/team.h"

namespace tle {

// A team (core/team.h): an aligned group of 4 to 32 threads in one warp.
struct WarpTeam {
  int rank, size;
  unsigned members;

  TLE_FN explicit WarpTeam(int team_size)
      : rank(threadIdx.x & (team_size - 1)),
        size(team_size),
        members((0xffffffffu >> (32 - team_size)) << ((threadIdx.x & 31) - rank)) {}

  TLE_FN Range share(int first, int last) const { return {first + rank, last, size}; }
  TLE_FN bool leader() const { return rank == 0; }

  TLE_FN void sync() const { __syncwarp(members); }

  template <class S>
  TLE_FN S largest(S value) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = max_or_nan(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
  }
};

// A whole warp, from which the teams of cuda/lockstep.h are made.
struct WholeWarp {
  int rank;

  TLE_FN WholeWarp() : rank(threadIdx.x & 31) {}

  TLE_FN void expect(bool) const {}

  TLE_FN void sync() const { __syncwarp(); }

  TLE_FN unsigned ballot(bool condition) const { return __ballot_sync(~0u, condition); }

  // The value of a member of this thread's group of N.
  template <int N, class V>
  TLE_FN V from(int member, V value) const {
    return by_words(value, [&](int word) { return __shfl_sync(~0u, word, member, N); });
  }

  // The value of thread rank ^ distance.
  template <class V>
  TLE_FN V across(int distance, V value) const {
    return by_words(value, [&](int word) { return __shfl_xor_sync(~0u, word, distance); });
  }

 private:
  template <class V, class Shuffle>
  static TLE_FN V by_words(V value, Shuffle shuffle) {
    if constexpr (std::is_same_v<V, double> || std::is_same_v<V, int64_t>) {
      const uint64_t bits = reinterpret<uint64_t>(value);
      const uint64_t low = unsigned(shuffle(int(bits))), high = unsigned(shuffle(int(bits >> 32)));
      return reinterpret<V>(high << 32 | low);
    } else if constexpr (std::is_arithmetic_v<V>) {
      return reinterpret<V>(shuffle(reinterpret<int>(value)));
    } else if constexpr (is_complex<V>) {
      return {by_words(value.re, shuffle), by_words(value.im, shuffle)};
    } else {
      TLE_UNROLL for (auto& entry : value.entries) entry = by_words(entry, shuffle);
      return value;
    }
  }
};

extern __shared__ double dynamic_shared[];

// The block's dynamic shared memory.
template <class S>
TLE_FN S* shared_memory() {
  return reinterpret_cast<S*>(dynamic_shared);
}

}  // namespace tle
