// The cyclic Jacobi method for Hermitian matrices (Golub and Van Loan, Matrix Computations,
// section 8.5), with the relative stopping rule of Demmel and Veselic.
#pragma once

#include "algorithms/rotation.h"

namespace tle {

// Diagonalizes a, whose norm is near 1, reading its lower triangle. The eigenvalues go to d and,
// if wanted, the eigenvectors to v. Returns the lanes that did not converge.
template <class T>
TLE_FN Mask<Real<T>> hermitian_jacobi(Matrix<T> a, Vector<Real<T>> d, Matrix<T> v, bool vectors) {
  using R = Real<T>;
  constexpr Scalar<R> eps2 = Limits<R>::ulp * Limits<R>::ulp / 4;
  const int n = a.rows;
  const auto coupled = [&](int p, int q) {
    return abs2(a(q, p)) > R(eps2) * abs(d[p] * d[q]) + R(eps2 * eps2);
  };
  const auto entry = [&](int i, int j) { return i > j ? a(i, j) : conj(a(j, i)); };
  const auto set_entry = [&](int i, int j, T x) { i > j ? a(i, j) = x : a(j, i) = conj(x); };

  TLE_UNROLL for (int i = 0; i < n; ++i) d[i] = real(a(i, i));
  set_identity(Solo(), v);
  for (int sweep = 0;; ++sweep) {
    Mask<R> open = R(0) > R(0);
    TLE_UNROLL for (int q = 1; q < n; ++q) {
      TLE_UNROLL for (int p = 0; p < q; ++p) open = open || coupled(p, q);
    }
    if (!any(open) || sweep == kMaxJacobiSweeps) return open;

    TLE_UNROLL for (int p = 0; p < n - 1; ++p) {
      TLE_UNROLL for (int q = p + 1; q < n; ++q) {
        const JacobiRotation<T> g(d[p], d[q], entry(p, q), coupled(p, q));
        d[p] = d[p] - g.shift;
        d[q] = d[q] + g.shift;
        a(q, p) = zero<T>();
        TLE_UNROLL for (int i = 0; i < n; ++i) {
          if (i == p || i == q) continue;
          T x = entry(i, p), y = entry(i, q);
          rotate(x, y, g.c, g.s);
          set_entry(i, p, x);
          set_entry(i, q, y);
        }
        if (!vectors) continue;
        TLE_UNROLL for (int i = 0; i < n; ++i) rotate(v(i, p), v(i, q), g.c, g.s);
      }
    }
  }
}

}  // namespace tle
