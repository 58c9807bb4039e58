// The phase of complex vectors in a backward pass. torch_linalg_ext/_formulas/spectrum.py derives
// it.
#pragma once

#include "algorithms/order.h"
#include "core/vector.h"

namespace tle {

template <class T>
TLE_FN Real<T> squared_norm(Matrix<T> a) {
  Real<T> sum = 0;
  TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) sum = sum + abs2(a(i, j));
  }
  return sum;
}

// Adds to the cotangent g what it gains from the rule that the pivots of v's columns stay real.
// sensitivity(j) is how fast the loss changes as column j is turned, and `other_norm2` the squared
// norm of any other cotangent. Returns the lanes in which the loss depends on a phase.
template <class Team, class T, class Sensitivity>
TLE_FN Mask<Real<T>> keep_pivots_real(Team team, Matrix<T> v, Matrix<T> g, Real<T> other_norm2,
                                      Sensitivity sensitivity) {
  using R = Real<T>;
  if constexpr (is_complex<T>) {
    const R threshold = max(R(1e-2), R(1e-3) * sqrt(squared_norm(g) + other_norm2));
    team.sync();
    R worst = 0;
    TLE_UNROLL for (int j : team.share(0, v.cols)) {
      const R c = sensitivity(j);
      const Pivot<T> pivot(v.col(j));
      const T gain = T(R(0), -c) * pivot.value / abs2(pivot.value);
      TLE_UNROLL for (int i = 0; i < v.rows; ++i) {
        g(i, j) = select(pivot.position == R(i), g(i, j) + gain, g(i, j));
      }
      worst = max_or_nan(worst, abs(c));
    }
    worst = team.largest(worst);
    team.sync();
    return worst > threshold && is_finite(worst);
  } else {
    return R(0) > R(0);
  }
}

}  // namespace tle
