// Exact scaling by powers of two, and the arithmetic that needs it to stay in range.
#pragma once

#include "core/complex.h"

namespace tle {

// The power of two `up` at or below a magnitude, and its reciprocal `down`. Both are always normal
// numbers, also for a magnitude of zero, so magnitude * down lies in [1, 4) unless it is subnormal.
template <class R>
struct Scale {
  R up, down;

  TLE_OP explicit Scale(R magnitude) {
    using L = Limits<R>;
    const R clamped = min(max(magnitude, R(L::min)), R(1 / L::min));
    const auto exponent = to_bits(clamped) & to_bits(L::infinity);
    up = reinterpret<R>(exponent);
    down = reinterpret<R>((2 * L::bias << L::fraction_bits) - exponent);
  }

  // log2(up). Adding 2^fraction_bits puts an integer in the low bits, which converts it for free.
  TLE_OP R exponent() const {
    using L = Limits<R>;
    const Scalar<R> shift = 1 / L::ulp;
    const R shifted = reinterpret<R>((to_bits(up) >> L::fraction_bits) | to_bits(shift));
    return shifted - R(shift + L::bias);
  }
};

// 2^exponent, for a whole number between -bias + 1 and bias.
template <class R>
TLE_OP R power_of_two(R exponent) {
  using L = Limits<R>;
  const auto biased = to_bits(exponent + R(1 / L::ulp + L::bias)) & (2 * L::bias + 1);
  return reinterpret<R>(biased << L::fraction_bits);
}

template <class R>
TLE_OP R hypotenuse(R x, R y) {
  const Scale<R> scale(max(abs(x), abs(y)));
  return sqrt(abs2(x * scale.down) + abs2(y * scale.down)) * scale.up;
}

template <class T>
TLE_OP Real<T> modulus(T x) {
  if constexpr (is_complex<T>) {
    return hypotenuse(x.re, x.im);
  } else {
    return abs(x);
  }
}

// x where it is not zero, and 1 there: a divisor that is safe when the dividend is zero with it.
template <class T>
TLE_OP T nonzero(T x) {
  return select(is_zero(x), one<T>(), x);
}

// Division by one number. It gives x / x = 1 exactly, and has no intermediate overflow, which a
// reciprocal would have at subnormal divisors.
template <class R>
struct Divisor {
  R value;
  TLE_OP explicit Divisor(R divisor) : value(divisor) {}
  template <class T>
  friend TLE_OP T operator/(T x, Divisor y) {
    return x / y.value;
  }
};

template <class R>
struct Divisor<Complex<R>> {
  R down, norm;
  Complex<R> conjugate;

  // A small divisor is scaled to below 1, so that no intermediate exceeds the quotient. A large one
  // stays above 1, so that none is a subnormal number, which may be flushed, unless the quotient
  // is.
  TLE_OP explicit Divisor(Complex<R> divisor) : down(Scale<R>(peak(divisor)).down) {
    down = select(peak(divisor) < R(32), down * R(0.25), down);
    conjugate = conj(divisor * down);
    norm = rounded_product(divisor * down, conjugate).re;
  }
  friend TLE_OP Complex<R> operator/(Complex<R> x, Divisor y) {
    return rounded_product(x * y.down, y.conjugate) / y.norm;
  }
};

}  // namespace tle
