// The determinant and the adjugate from an LU factorization. Their exponents are kept apart, so
// that they overflow only where the result does.
#pragma once

#include "algorithms/exponents.h"
#include "algorithms/lu.h"

namespace tle {

// The power of two that brings `size` near `target`. What it takes away is added to `exponent`.
template <class R>
TLE_OP R split_off(R size, Scalar<R> target, R& exponent) {
  const Scale<R> scale(max(size, R(Limits<R>::min * target)) * R(1 / target));
  exponent = exponent + scale.exponent();
  return scale.down;
}

// Scales the columns that elimination could grow out of range, as little as will do, and those of
// a matrix that is tiny throughout. That changes neither the pivoting nor the rounding.
template <class Team, class T>
TLE_RARE void scale_extreme_columns(Team team, Matrix<T> a, Mask<Real<T>> tiny, Real<T> ceiling,
                                    Vector<Real<T>> exponents) {
  using R = Real<T>;
  TLE_UNROLL for (int j : team.share(0, a.cols)) {
    const R size = largest_of(a.col(j));
    const Scale<R> scale(select(tiny, size, max(max(size, R(1)) / ceiling, R(1))));
    TLE_UNROLL for (int i = 0; i < a.rows; ++i) a(i, j) = a(i, j) * scale.down;
    exponents[j] = scale.exponent();
  }
  team.sync();
}

// P A = L U 2^diag(exponents), with L and U in place of A.
template <class T>
struct ScaledLu {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Matrix<T> a{memory, n, n};
  Vector<R> swaps{memory, n}, exponents{memory, n};

  constexpr ScaledLu(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // Returns the lanes in which A is finite.
  template <class Team>
  TLE_FN Mask<R> factor(Team team) const {
    const R largest = largest_entry(team, a);
    const R ceiling = Limits<R>::max / Scalar<R>(2 << (n < 23 ? n : 23));
    const auto tiny = largest < R(Limits<R>::root_min);
    assign(team, exponents.as_column(), [](int, int) { return R(0); });
    if (anywhere(team, tiny || largest > ceiling))
      scale_extreme_columns(team, a, tiny, ceiling, exponents);
    lu_factor(team, a, swaps);
    return is_finite(largest);
  }

  // det A = the result times 2^exponent.
  TLE_FN T determinant(R& exponent) const {
    T fraction = T(permutation_sign(swaps));
    exponent = 0;
    TLE_UNROLL for (int k = 0; k < n; ++k) {
      exponent = exponent + exponents[k];
      fraction = fraction * (a(k, k) * split_off(peak(a(k, k)), 1, exponent));
      // Four subnormal pivots cannot underflow it.
      if (k % 4 == 3) fraction = fraction * split_off(peak(fraction), 1, exponent);
    }
    return fraction;
  }

  // x <- adj A = det(P) adj(U 2^diag(exponents)) L^-1 P, which divides by no pivot and so holds at
  // any rank. Overwrites U and the exponents.
  template <class Team>
  TLE_FN void adjugate(Team team, Matrix<T> x) const {
    TLE_UNROLL for (int j : team.share(0, n)) {
      R size = 0;
      TLE_UNROLL for (int i = 0; i <= j; ++i) size = max(size, peak(a(i, j)));
      const R down = split_off(size, kModerate<R>, exponents[j]);
      TLE_UNROLL for (int i = 0; i <= j; ++i) a(i, j) = a(i, j) * down;
    }
    team.sync();
    R total = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) total = total + exponents[j];
    team.sync();
    TLE_UNROLL for (int i : team.share(0, n)) {
      exponents[i] = total - exponents[i] + row_of_triangle_adjugate(i, x.row(i));
    }
    team.sync();
    divide_by_lower_factor(team, a, swaps, x);
    TLE_UNROLL for (int i : team.share(0, n)) {
      const R exponent = exponents[i];
      TLE_UNROLL for (int j = 0; j < n; ++j) x(i, j) = times_power_of_two(x(i, j), exponent);
    }
    team.sync();
  }

  // Row i of det(P) adj U, without the exponent that is returned. U grows by a column at a time:
  // adj [[U, u], [0, d]] = [[d adj U, -(adj U) u], [0, det U]].
  TLE_FN R row_of_triangle_adjugate(int i, Vector<T> x) const {
    R exponent = 0;
    T lead = T(permutation_sign(swaps));
    TLE_UNROLL for (int k = 0; k < i; ++k) {
      lead = lead * split_off(peak(lead), kModerate<R>, exponent) * a(k, k);
      x[k] = zero<T>();
    }
    x[i] = lead;
    R down = split_off(peak(lead), kModerate<R>, exponent);
    TLE_UNROLL for (int j = i + 1; j < n; ++j) {
      T sum = zero<T>();
      R size = 0;
      TLE_UNROLL for (int k = i; k < j; ++k) {
        const T entry = x[k] * down;
        sum = minus_product(sum, entry, a(k, j));
        x[k] = entry * a(j, j);
        size = max(size, peak(x[k]));
      }
      x[j] = sum;
      down = split_off(max(size, peak(sum)), kModerate<R>, exponent);
    }
    TLE_UNROLL for (int k = i; k < n; ++k) x[k] = x[k] * down;
    return exponent;
  }
};

}  // namespace tle
