// The one-sided Jacobi method of Hestenes (Golub and Van Loan, Matrix Computations, section 8.6.4).
#pragma once

#include "algorithms/rotation.h"

namespace tle {

// Rotates the columns of a, whose norm is near 1, until they are orthogonal. If wanted, w is set so
// that the matrix given equals a w^T. Returns the lanes that did not converge.
template <class T>
TLE_FN Mask<Real<T>> orthogonalize_columns(Matrix<T> a, Matrix<T> w, bool vectors) {
  using R = Real<T>;
  constexpr Scalar<R> ulp = Limits<R>::ulp;
  // The squared cosine that rounding in an inner product can cause. The floor stops work on the
  // noise that is left in place of a zero column.
  const R tolerance = R(ulp * ulp) * R(a.rows + 1), floor = ulp * ulp * ulp * ulp * ulp;

  set_identity(Solo(), w);
  for (int sweep = 0;; ++sweep) {
    Mask<R> open = R(0) > R(0);
    TLE_UNROLL for (int p = 0; p < a.cols - 1; ++p) {
      TLE_UNROLL for (int q = p + 1; q < a.cols; ++q) {
        R pp = abs2(a(0, p)), qq = abs2(a(0, q));
        T pq = conj(a(0, p)) * a(0, q);
        TLE_UNROLL for (int i = 1; i < a.rows; ++i) {
          pp = pp + abs2(a(i, p));
          qq = qq + abs2(a(i, q));
          pq = plus_product(pq, conj(a(i, p)), a(i, q));
        }
        const auto coupled = abs2(pq) > tolerance * pp * qq + floor;
        if (!any(coupled)) continue;
        open = open || coupled;
        const JacobiRotation<T> g(pp, qq, pq, coupled);
        TLE_UNROLL for (int i = 0; i < a.rows; ++i) rotate(a(i, p), a(i, q), g.c, g.s);
        if (!vectors) continue;
        TLE_UNROLL for (int i = 0; i < w.rows; ++i) rotate(w(i, p), w(i, q), g.c, conj(g.s));
      }
    }
    if (!any(open) || sweep == kMaxJacobiSweeps) return open;
  }
}

}  // namespace tle
