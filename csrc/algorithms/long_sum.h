// Sums of products in extra precision.
#pragma once

#include "core/complex.h"

namespace tle {

// A sum of products with half as many digits again. The leading halves of two factors multiply
// exactly, and Knuth's two-sum recovers what adding that product loses.
template <class R>
struct LongSum {
  R head = 0, tail = 0;

  TLE_OP void add(R a, R x) {
    const R a1 = leading_half(a), x1 = leading_half(x), product = a1 * x1;
    const R sum = head + product, added = sum - head;
    tail = tail + ((head - (sum - added)) + (product - added)) + (a1 * (x - x1) + (a - a1) * x);
    head = sum;
  }

  static TLE_OP R leading_half(R x) {
    using L = Limits<R>;
    return reinterpret<R>(to_bits(x) & -(typename L::Int(2) << L::fraction_bits / 2));
  }
};

template <class R>
struct LongSum<Complex<R>> {
  Complex<R> head = R(0), tail = R(0);

  template <class T>
  TLE_OP void add(T a, Complex<R> x) {
    LongSum<R> re{head.re, tail.re}, im{head.im, tail.im};
    re.add(real(a), x.re), im.add(real(a), x.im);
    if constexpr (is_complex<T>) re.add(-a.im, x.im), im.add(a.im, x.re);
    head = {re.head, im.head}, tail = {re.tail, im.tail};
  }
};

}  // namespace tle
