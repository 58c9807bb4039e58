// Whether two numbers are close: equal, or a finite distance of at most atol + rtol |b| apart.
// Written without branches, so that a loop over it vectorizes.
#pragma once

#include "core/scaling.h"

#ifdef __clang__  // Logical operators would branch, and the loops around these would not vectorize.
#pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif

namespace tle {

// The 16-bit floats, which are compared in float.
struct Half {
  uint16_t bits;

  TLE_OP float widen() const {
    // In a float's position the exponent is off by 112. A subnormal borrows a leading 1 and gives
    // it back, so that no float is subnormal: the processor may be set to flush those.
    const uint32_t magnitude = uint32_t(bits & 0x7fff) << 13, sign = uint32_t(bits & 0x8000) << 16;
    const uint32_t subnormal = (bits & 0x7c00) == 0, special = (bits & 0x7c00) == 0x7c00;
    const float size = reinterpret<float>(magnitude + ((112 + subnormal) << 23)) -
                       reinterpret<float>(-subnormal & (113 << 23));
    return reinterpret<float>(sign | reinterpret<uint32_t>(size) | (-special & 0x7f800000));
  }
};

struct BFloat16 {
  uint16_t bits;
  TLE_OP float widen() const { return reinterpret<float>(uint32_t(bits) << 16); }
};

struct ComplexHalf {
  Half re, im;
  TLE_OP Complex<float> widen() const { return {re.widen(), im.widen()}; }
};

template <class E>
TLE_OP auto widen(E x) {
  if constexpr (std::is_arithmetic_v<Real<E>>) {
    return x;
  } else {
    return x.widen();
  }
}

// The type in which elements of type E take their tolerances.
template <class E>
using Tolerance = std::conditional_t<std::is_integral_v<E>, double, Real<decltype(widen(E()))>>;

// The modulus in double precision for complex64, where it rounds correctly and cannot overflow.
template <class T>
TLE_OP Real<T> distance(T x) {
  if constexpr (std::is_same_v<T, Complex<float>>) {
    return float(sqrt(double(x.re) * x.re + double(x.im) * x.im));
  } else {
    return modulus(x);
  }
}

template <class E>
TLE_OP bool is_close(E left, E right, Tolerance<E> rtol, Tolerance<E> atol, bool equal_nan) {
  const auto a = widen(left), b = widen(right);
  if constexpr (std::is_integral_v<E>) {
    using Unsigned = std::make_unsigned_t<E>;
    const Unsigned gap = a > b ? Unsigned(a) - Unsigned(b) : Unsigned(b) - Unsigned(a);
    const double allowed = atol + rtol * abs(double(b));
    if constexpr (sizeof(E) < 8) {
      return (gap == 0) | (double(gap) <= allowed);
    } else {  // a double cannot hold the gap, but it can be rounded down to one that can
      const bool in_range = (allowed >= 0) & (allowed < 0x1p64);
      return (allowed >= 0x1p64) | (gap <= uint64_t(in_range ? allowed : 0));
    }
  } else {
    const auto gap = distance(a - b);
    const bool equal = (real(a) == real(b)) & (imag(a) == imag(b));
    const bool near = is_finite(gap) & (gap <= atol + rtol * distance(b));
    const auto is_nan = [](auto x) { return (real(x) != real(x)) | (imag(x) != imag(x)); };
    return equal | near | (equal_nan & is_nan(a) & is_nan(b));
  }
}

}  // namespace tle
