// Arithmetic on the exponents of numbers whose products may be out of range.
#pragma once

#include "core/scaling.h"

namespace tle {

// Scale's `down` without its clamps, for a magnitude below 1 / min. It is finite at zero.
template <class R>
TLE_OP R reciprocal_power_of_two(R magnitude) {
  using L = Limits<R>;
  const auto exponent = to_bits(magnitude) & to_bits(L::infinity);
  return reinterpret<R>((2 * L::bias << L::fraction_bits) - exponent);
}

// The exponent of a magnitude, and that of the least normal number for anything below it.
template <class R>
TLE_OP R exponent_of(R magnitude) {
  return Scale<R>(magnitude).exponent();
}

// x 2^exponent, for a whole number of any size.
template <class T>
TLE_OP T times_power_of_two(T x, Real<T> exponent) {
  using R = Real<T>;
  const R limit = Limits<R>::bias - 1;
  const R last = min(max(exponent, -limit), limit);
  const R middle = min(max(exponent - last, -limit), limit);
  const R first = min(max(exponent - last - middle, -limit), limit);
  return x * power_of_two(first) * power_of_two(middle) * power_of_two(last);
}

}  // namespace tle
