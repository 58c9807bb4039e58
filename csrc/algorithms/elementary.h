// The few transcendental functions that the kernels need, for every lane type.
#pragma once

#include "core/scaling.h"

namespace tle {

// log(x 2^exponent) for a normal, positive x, with a small relative error also near 1. It is the
// series of 2 atanh s, s = (y - 1) / (y + 1), at the y nearest to 1 that is x times a power of two.
template <class R>
TLE_FN R log_of_scaled(R x, R exponent = R(0)) {
  const Scale<R> scale(x * R(1.4142135623730951));
  const R y = x * scale.down, s = (y - R(1)) / (y + R(1));
  constexpr int terms = sizeof(Scalar<R>) == 4 ? 5 : 11;  // |s| < 0.172
  R series = 0;
  TLE_UNROLL for (int k = terms - 1; k >= 0; --k) series = series * (s * s) + R(2.0 / (2 * k + 1));
  return series * s + (exponent + scale.exponent()) * R(0.6931471805599453);
}

// (exp(x) - 1) / x for |x| <= 1, by its Taylor series.
template <class R>
TLE_FN R exp_quotient(R x) {
  constexpr int terms = sizeof(Scalar<R>) == 4 ? 11 : 19;
  R series = 1;
  TLE_UNROLL for (int k = terms; k >= 2; --k) series = series * (x * R(1.0 / k)) + R(1);
  return series;
}

}  // namespace tle
