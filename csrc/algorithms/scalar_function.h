// The functions that matrix_sqrth, matrix_logh, matrix_exph and matrix_powh apply to eigenvalues.
// torch_linalg_ext/_formulas/scalar_functions.py has the same in ATen's terms.
#pragma once

#include "algorithms/elementary.h"

namespace tle {

template <class R>
struct ScalarFunction {
  using L = Limits<R>;
  enum Kind { kPower, kSqrt, kLog, kExp };
  Kind kind;
  R p;  // the exponent of a power

  TLE_OP ScalarFunction(bool root, bool log, bool exp, R exponent)
      : kind(root  ? kSqrt
             : log ? kLog
             : exp ? kExp
                   : kPower),
        p(root ? R(0.5) : exponent) {}

  // A fractional power accepts an x that is negative by at most `rounding`.
  TLE_FN Mask<R> is_defined(R x, R rounding) const {
    if (kind == kExp) return x == x;
    if (kind == kLog) return x > R(0);
    return is_finite(p) && (is_whole(p) || x >= -rounding) && (p >= R(0) || argument(x) != R(0));
  }

  // It takes that x as zero.
  TLE_OP R argument(R x) const {
    return kind == kLog || kind == kExp ? x : select(!is_whole(p) && x < R(0), R(0), x);
  }

  // f(x). With `over_x`, a power is divided by x, so that it is in range whenever its slope is.
  TLE_FN R operator()(R x, bool over_x = false) const {
    if (kind == kSqrt) return sqrt(x);
    if (kind == kExp) return exponential(x);
    const Parts parts(abs(x));
    if (kind == kPower) return power(x, parts, over_x);
    return select(is_finite(x), log_of_scaled(parts.fraction, parts.exponent), x);
  }

  // (f(a) - f(b)) / (a - b) for a >= b, given their images with `over_x`. The quotient itself
  // serves where the images differ by a factor of e or more; closer than that it would cancel.
  // Between two zeros, an infinite slope is dropped.
  TLE_FN R divided_difference(R a, R b, R image_a, R image_b) const {
    if (kind == kSqrt) return select(a == R(0), R(0), R(1) / (image_a + image_b));
    if (kind == kExp) {
      return select(a - b < R(1), image_a * exp_quotient(b - a), (image_a - image_b) / (a - b));
    }
    const R ratio = b / a, log_ratio = log_of_scaled(ratio);
    const R log_quotient = select(ratio == R(1), R(1), log_ratio / (ratio - R(1)));
    const auto comparable = ratio >= R(L::min) && ratio <= R(1 / L::min) / 2;
    if (kind == kLog) return select(comparable, log_quotient / a, (image_a - image_b) / (a - b));

    const R change = p * log_ratio, near = image_a * (log_quotient * p * exp_quotient(change));
    const auto term = [&](R x, R image) { return select(x == R(0), R(0), image * (x / (a - b))); };
    const R far = term(a, image_a) - term(b, image_b);
    return select(p == R(0) || p == R(1), p, select(comparable && abs(change) < R(1), near, far));
  }

 private:
  static constexpr double kLn2 = 0.6931471805599453, kMostExponent = 2 * (L::bias - 1);

  // A positive x as fraction 2^exponent, with the fraction near 1, also if x is subnormal.
  struct Parts {
    R fraction, exponent;

    TLE_OP explicit Parts(R x) {
      const auto subnormal = x < R(L::min);
      const R normal = select(subnormal, x * R(1 / L::ulp), x);
      const Scale<R> scale(normal * R(1.4142135623730951));
      fraction = normal * scale.down;
      exponent = scale.exponent() - select(subnormal, R(L::fraction_bits), R(0));
    }
  };

  static TLE_OP R clamped(R x, R limit) { return min(max(x, -limit), limit); }

  // The nearest whole number, for |x| below 1 / (2 ulp).
  static TLE_OP R nearest(R x) { return (x + R(1.5 / L::ulp)) - R(1.5 / L::ulp); }

  static TLE_OP Mask<R> is_whole(R x) {
    const R size = abs(x), large = 1 / L::ulp;
    return size >= large || (size + large) - large == size;
  }

  // y e^r 2^k for a whole k. If |r| > 1, then k puts the result out of range anyway.
  static TLE_FN R grown(R y, R r, R k) {
    r = clamped(r, R(1));
    const R first = clamped(k, R(L::bias - 1)), second = clamped(k - first, R(L::bias - 1));
    return y * (R(1) + r * exp_quotient(r)) * power_of_two(second) * power_of_two(first);
  }

  // ln 2 is split so that k times its first part is exact (Cody and Waite's reduction).
  static TLE_FN R exponential(R x) {
    constexpr double head = 355.0 / 512, tail = -2.1219444005469058e-4;
    const R k = nearest(clamped(x * R(1 / kLn2), R(kMostExponent)));
    return grown(R(1), (x - k * R(head)) - k * R(tail), k);
  }

  // |x|^p = 2^(p exponent) e^(p log fraction). p is split so that its head times the exponent is
  // exact; otherwise the error would grow with log |x|.
  TLE_FN R power(R x, Parts parts, bool over_x) const {
    const R head = reinterpret<R>(to_bits(p) & ~typename L::Int(0xfff));
    const R exact = head * parts.exponent, rest = (p - head) * parts.exponent;
    const R of_fraction = p * log_of_scaled(parts.fraction);
    const R k = nearest(clamped(exact + rest + of_fraction * R(1 / kLn2), R(2 * kMostExponent)));
    const R r = ((exact - k) + rest) * R(kLn2) + of_fraction;
    R y = over_x ? grown(R(1) / parts.fraction, r, k - parts.exponent) : grown(R(1), r, k);

    const R degree = over_x ? p - R(1) : p, infinity = L::infinity;
    y = select(x == R(0), select(degree > R(0), R(0), infinity), y);
    y = select(is_finite(x), y, select(degree > R(0), infinity, R(0)));
    const auto odd = !is_whole(p * R(0.5));
    y = select(x < R(0) && (over_x ? !odd : odd), -y, y);
    // The commonest whole powers come out exact.
    y = select(degree == R(2), x * x, select(degree == R(-1), R(1) / x, y));
    return select(degree == R(0), R(1), select(degree == R(1), x, y));
  }
};

}  // namespace tle
