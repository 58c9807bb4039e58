// Permutations that differ from lane to lane, and the order and phase of vectors.
//
// A permutation is a list of swaps, as in LAPACK: step k exchanges positions k and swaps[k] >= k.
// Indices are held in the real lane type, where they are exact.
#pragma once

#include "algorithms/blocked.h"
#include "algorithms/registers.h"
#include "core/scaling.h"

namespace tle {

template <class M, class T>
TLE_OP void swap_where(M mask, T& x, T& y) {
  const T old = x;
  x = select(mask, y, old);
  y = select(mask, old, y);
}

// swap_rows for a pack of larger matrices, which visits only the rows that some lane chose.
template <class T>
TLE_FN void swap_chosen_rows(Matrix<T> a, int k, Real<T> partner) {
  using R = Real<T>;
  int rows[sizeof(R) / sizeof(Scalar<R>) + 1], count = 0;
  for (int i = k + 1; i < a.rows; ++i) {
    rows[count] = i;
    count += any(partner == R(i));
  }
  share_in_blocks<T>(Solo(), count ? a.cols : 0, [&](int j, auto width) {
    T held[width];
    for (int c = 0; c < width; ++c) held[c] = a(k, j + c);
    for (int r = 0; r < count; ++r) {
      const auto chosen = partner == R(rows[r]);
      for (int c = 0; c < width; ++c) swap_where(chosen, held[c], a(rows[r], j + c));
    }
    for (int c = 0; c < width; ++c) a(k, j + c) = held[c];
  });
}

// Exchanges rows k and `partner` >= k. Each member touches its own columns, so there is no barrier.
template <class Team, class T>
TLE_FN void swap_rows(Team team, Matrix<T> a, int k, Real<T> partner) {
  if constexpr (is_solo<Team>) {
    if (!in_registers<Team> && a.rows > 8) return swap_chosen_rows(a, k, partner);
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
      T held = a(k, j);
      TLE_UNROLL for (int i = k + 1; i < a.rows; ++i)
          swap_where(partner == Real<T>(i), held, a(i, j));
      a(k, j) = held;
    }
  } else {
    for (int j : team.share(0, a.cols)) swap_where(true, a(k, j), a(int(partner), j));
  }
}

template <class Team, class T>
TLE_FN void permute_rows(Team team, Matrix<T> a, Vector<Real<T>> swaps) {
  if constexpr (is_packed<T>) {
    if (swaps_in_blocks(a)) return swap_rows_in_blocks(a, swaps, 0, swaps.size, 1);
  }
  TLE_UNROLL for (int k = 0; k < swaps.size; ++k) swap_rows(team, a, k, swaps[k]);
  team.sync();
}

template <class Team, class T>
TLE_FN void unpermute_rows(Team team, Matrix<T> a, Vector<Real<T>> swaps) {
  if constexpr (is_packed<T>) {
    if (swaps_in_blocks(a)) return swap_rows_in_blocks(a, swaps, swaps.size - 1, -1, -1);
  }
  TLE_UNROLL for (int k = swaps.size - 1; k >= 0; --k) swap_rows(team, a, k, swaps[k]);
  team.sync();
}

// Finds the swaps of a stable sort, where before(i, j) says that item i must precede item j.
template <class Team, class R, class Before>
TLE_FN void plan_sort(Team team, Vector<R> swaps, Before before) {
  const int n = swaps.size;
  // First, each item's final position.
  TLE_UNROLL for (int i : team.share(0, n)) {
    R position = 0;
    TLE_UNROLL for (int j = 0; j < i; ++j) position = select(before(i, j), position, position + 1);
    TLE_UNROLL for (int j = i + 1; j < n; ++j) position =
        select(before(j, i), position + 1, position);
    swaps[i] = position;
  }
  team.sync();
  if (team.leader()) {
    TLE_UNROLL for (int k = 0; k < n; ++k) {
      R partner = k;
      TLE_UNROLL for (int i = k + 1; i < n; ++i) {
        const auto belongs_here = swaps[i] == R(k);
        partner = select(belongs_here, R(i), partner);
        swaps[i] = select(belongs_here, swaps[k], swaps[i]);
      }
      swaps[k] = partner;
    }
  }
  team.sync();
}

// A vector's first component within a factor 1 - 2^-8 of the largest, which must be near 1. The
// margin keeps a symmetric vector from flipping on rounding.
template <class T>
struct Pivot {
  using R = Real<T>;
  T value = one<T>();
  R position = 0;

  TLE_FN explicit Pivot(Vector<T> v) {
    R threshold = 0;
    TLE_UNROLL for (int i = 0; i < v.size; ++i) threshold = max(threshold, abs2(v[i]));
    threshold = threshold * R((1 - 0x1p-8) * (1 - 0x1p-8));
    TLE_UNROLL for (int i = v.size - 1; i >= 0; --i) {
      const auto large = abs2(v[i]) >= threshold;
      value = select(large, v[i], value);
      position = select(large, R(i), position);
    }
  }
};

// Makes a vector's pivot real and positive, and returns the unit factor that did it.
template <class T>
TLE_FN T orient(Vector<T> v) {
  using R = Real<T>;
  const Pivot<T> pivot(v);
  T factor;
  if constexpr (is_complex<T>) {
    factor = conj(pivot.value) / sqrt(abs2(pivot.value));
  } else {
    factor = flip_sign(R(1), pivot.value);
  }
  TLE_UNROLL for (int i = 0; i < v.size; ++i) {
    v[i] = v[i] * factor;
    if constexpr (is_complex<T>) v[i].im = select(pivot.position == R(i), R(0), v[i].im);
  }
  return factor;
}

}  // namespace tle
