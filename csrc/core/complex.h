// Complex numbers over any real lane type, and the functions that let one algorithm serve both.
#pragma once

#include "core/scalar.h"

namespace tle {

template <class R>
struct Complex {
  R re, im;

  Complex() = default;
  TLE_OP Complex(R real, R imag = R(0)) : re(real), im(imag) {}

  friend TLE_OP Complex operator-(Complex x) { return {-x.re, -x.im}; }
  friend TLE_OP Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
  friend TLE_OP Complex operator-(Complex x, Complex y) { return {x.re - y.re, x.im - y.im}; }
  friend TLE_OP Complex operator*(Complex x, Complex y) {
    return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
  }
  friend TLE_OP Complex operator+(Complex x, R y) { return {x.re + y, x.im}; }
  friend TLE_OP Complex operator-(Complex x, R y) { return {x.re - y, x.im}; }
  friend TLE_OP Complex operator*(Complex x, R y) { return {x.re * y, x.im * y}; }
  friend TLE_OP Complex operator*(R x, Complex y) { return y * x; }
  friend TLE_OP Complex operator/(Complex x, R y) { return {x.re / y, x.im / y}; }
  friend TLE_OP Complex select(Mask<R> mask, Complex yes, Complex no) {
    return {select(mask, yes.re, no.re), select(mask, yes.im, no.im)};
  }
};

template <class T>
struct RealOf {
  using Type = T;
};
template <class R>
struct RealOf<Complex<R>> {
  using Type = R;
};
template <class T>
using Real = typename RealOf<T>::Type;
template <class T>
inline constexpr bool is_complex = !std::is_same_v<T, Real<T>>;

template <class T>
TLE_OP T zero() {
  return T(Real<T>(0));
}

template <class T>
TLE_OP T one() {
  return T(Real<T>(1));
}

// clang-format off
template <class R> TLE_OP R real(R x) { return x; }
template <class R> TLE_OP R real(Complex<R> x) { return x.re; }
template <class R> TLE_OP R imag(R) { return R(0); }
template <class R> TLE_OP R imag(Complex<R> x) { return x.im; }
template <class R> TLE_OP R conj(R x) { return x; }
template <class R> TLE_OP Complex<R> conj(Complex<R> x) { return {x.re, -x.im}; }

// The squared modulus.
template <class R> TLE_OP R abs2(R x) { return x * x; }
template <class R> TLE_OP R abs2(Complex<R> x) { return x.re * x.re + x.im * x.im; }

// |Re x| + |Im x|: LAPACK's stand-in for the modulus.
template <class R> TLE_OP R abs1(R x) { return abs(x); }
template <class R> TLE_OP R abs1(Complex<R> x) { return abs(x.re) + abs(x.im); }

// The larger of |Re x| and |Im x|. It cannot overflow, and is NaN when either part is.
template <class R> TLE_OP R peak(R x) { return abs(x); }
template <class R> TLE_OP R peak(Complex<R> x) { return max_or_nan(abs(x.re), abs(x.im)); }
// clang-format on

template <class T>
TLE_OP Mask<Real<T>> is_zero(T x) {
  return peak(x) == Real<T>(0);
}

// sum + x y and sum - x y, associated so that each real product fuses into one multiply-add.
template <class T, class U>
TLE_OP T plus_product(T sum, U x, T y) {
  if constexpr (is_complex<U>) {
    return {sum.re + x.re * y.re - x.im * y.im, sum.im + x.re * y.im + x.im * y.re};
  } else {
    return sum + x * y;
  }
}

template <class T, class U>
TLE_OP T minus_product(T sum, U x, T y) {
  if constexpr (is_complex<U>) {
    return {sum.re - x.re * y.re + x.im * y.im, sum.im - x.re * y.im - x.im * y.re};
  } else {
    return sum - x * y;
  }
}

template <class R>
TLE_OP Complex<R> rounded_product(Complex<R> x, Complex<R> y) {
  return {rounded_product(x.re, y.re) - rounded_product(x.im, y.im),
          rounded_product(x.re, y.im) + rounded_product(x.im, y.re)};
}

}  // namespace tle
