// A second look at the eigenvalues that the QR iteration cannot tell from zero.
//
// With its right and left vectors x and y, an eigenvalue is y A x / y x, in which their errors
// appear only squared (Wilkinson, The Algebraic Eigenvalue Problem, 1965, chapter 3). With A x
// summed in extra precision, what is left in doubt is the rounding of A's own entries.
#pragma once

#include "algorithms/long_sum.h"
#include "algorithms/prepare.h"

namespace tle {

// The eigenvector z of a triangular t for its k-th value, from entry k back. Values within
// `least_gap` of that one count as the same, with independent vectors.
template <class R>
TLE_FN void back_substitute(Matrix<Complex<R>> t, Vector<Complex<R>> values, int k, R least_gap,
                            Vector<Complex<R>> z) {
  using C = Complex<R>;
  z[k] = one<C>();
  TLE_UNROLL for (int i = k - 1; i >= 0; --i) {
    C sum = zero<C>();
    TLE_UNROLL for (int j = i + 1; j <= k; ++j) sum = plus_product(sum, t(i, j), z[j]);
    const C gap = values[k] - values[i];
    z[i] = select(peak(gap) > least_gap, sum / Divisor<C>(gap), zero<C>());
  }
}

// Given a = q t q^H, of moderate norm and with `values` for the diagonal of t, improves those that
// are within their `noise` of zero, and lowers it to what rounding a's entries to `ulp` could do.
// With `as_given`, a lone one is spared that too. `scratch` has three rows.
template <class Team, class T, class R = Real<T>, class C = Complex<R>>
TLE_RARE void refine_small_eigenvalues(Team team, Matrix<T> a, Matrix<C> t, Matrix<C> q,
                                       Vector<C> values, Vector<R> noise, Matrix<C> scratch,
                                       Mask<R> wanted, bool as_given, Scalar<R> ulp) {
  const int n = a.rows;
  const Vector<C> z = scratch.row(0), x = scratch.row(1), y = scratch.row(2);
  const auto reversed = [](Vector<C> v) { return v.as_column().upside_down().col(0); };
  // Three standard deviations of the rounding in an entry that is a sum of n terms.
  const R unit = sqrt(R(n > 3 ? n : 3)) * R(Scalar<R>(0.433) * ulp);
  // Rounding spreads a multiple zero the further, the more values share it.
  R spread = as_given ? -1 : 0;
  TLE_UNROLL for (int k = 0; k < n; ++k) spread =
      spread + select(peak(values[k]) < noise[k], R(1), R(0));
  TLE_UNROLL for (int k = 0; k < n; ++k) {
    const auto small = wanted && peak(values[k]) < noise[k];
    if (!any(small)) continue;
    // The squared errors of the vectors stay below this, unless another value is nearly as small.
    const R least = noise[k] * R(1. / 64);
    if (team.leader()) {  // the two vectors share only their entry of 1, so y x = 1
      back_substitute(t, values, k, least, z);
      back_substitute(t.reversed().transposed(), reversed(values), n - 1 - k, least, reversed(z));
    }
    team.sync();
    TLE_UNROLL for (int i : team.share(0, n)) {
      C right = zero<C>(), left = zero<C>();
      TLE_UNROLL for (int j = 0; j <= k; ++j) right = plus_product(right, q(i, j), z[j]);
      TLE_UNROLL for (int j = k; j < n; ++j) left = plus_product(left, conj(q(i, j)), z[j]);
      x[i] = right, y[i] = left;
    }
    team.sync();
    // Each row's share of the quotient goes to y, and that of its terms' squares to z.
    TLE_UNROLL for (int i : team.share(0, n)) {
      LongSum<C> sum;
      R squares = 0;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        sum.add(a(i, j), x[j]);
        squares = squares + abs2(a(i, j)) * abs2(x[j]);
      }
      z[i] = C(squares * abs2(y[i]));
      y[i] = y[i] * (sum.head + sum.tail);
    }
    team.sync();
    if (team.leader()) {
      C quotient = zero<C>();
      R squares = 0;
      TLE_UNROLL for (int i = 0; i < n; ++i) quotient = quotient + y[i],
                                             squares = squares + z[i].re;
      const R rounding = sqrt(squares) * spread * unit;
      // A larger step would no longer fit the rest of the decomposition.
      const auto taken = small && peak(quotient - values[k]) < noise[k] && is_finite(rounding);
      values[k] = select(taken, quotient, values[k]);
      noise[k] = select(taken, max(rounding, least), noise[k]);
    }
    team.sync();
  }
  team.sync();
}

}  // namespace tle
