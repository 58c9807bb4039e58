// The cyclic Jacobi method for Hermitian matrices (Golub and Van Loan, Matrix Computations,
// section 8.5), with the relative stopping rule of Demmel and Veselic.
#pragma once

#include "algorithms/order.h"
#include "algorithms/rotation.h"

namespace tle {

// Diagonalizes the chosen lanes of a, whose norm is moderate (prepare.h), in its lower triangle.
// The diagonal goes to d and, if wanted, v is multiplied by the eigenvectors. Returns the lanes
// that did not converge. kLarge adds what pays only at larger sizes: skipping and sorting.
template <bool kLarge, class Team, class T>
TLE_FN Mask<Real<T>> hermitian_jacobi(Team team, Matrix<T> a, Vector<Real<T>> d, Matrix<T> v,
                                      bool vectors, Mask<Real<T>> chosen, int sweeps) {
  using R = Real<T>;
  constexpr Scalar<R> eps2 = Limits<R>::ulp * Limits<R>::ulp / 4;
  const int n = a.rows;
  const auto coupled = [&](int p, int q) {
    return chosen && abs2(a(q, p)) > R(eps2) * abs(d[p] * d[q]) + R(Limits<R>::min);
  };

  assign(team, d.as_column(), [&](int i, int) { return real(a(i, i)); });
  for (int sweep = 0;; ++sweep) {
    Mask<R> open = R(0) > R(0);
    TLE_UNROLL for (int q = 1; q < n; ++q) {
      TLE_UNROLL for (int p = 0; p < q; ++p) open = open || coupled(p, q);
    }
    team.sync();
    if (!any(open) || sweep == sweeps) return open;

    TLE_UNROLL for (int p = 0; p < n - 1; ++p) {
      TLE_UNROLL for (int q = p + 1; q < n; ++q) {
        const auto wanted = coupled(p, q);
        if (kLarge && !any(wanted)) continue;
        JacobiRotation<T> g(d[p], d[q], conj(a(q, p)), wanted);
        R first = d[p] - g.shift, second = d[q] + g.shift;
        if (kLarge) swap_where(g.exchange(abs(second) > abs(first)), first, second);
        team.sync();
        if (team.leader()) {
          d[p] = first, d[q] = second;
          a(q, p) = kLarge ? select(wanted, zero<T>(), a(q, p)) : zero<T>();
        }
        // Columns p and q, of which the parts above the diagonal are stored as rows.
        TLE_UNROLL for (int i : team.share(0, p)) rotate(a(p, i), a(q, i), g.c, conj(g.s));
        TLE_UNROLL for (int i : team.share(p + 1, q)) {
          T y = conj(a(q, i));
          rotate(a(i, p), y, g.c, g.s);
          a(q, i) = conj(y);
        }
        TLE_UNROLL for (int i : team.share(q + 1, n)) rotate(a(i, p), a(i, q), g.c, g.s);
        if (vectors) {
          TLE_UNROLL for (int i : team.share(0, n)) rotate(v(i, p), v(i, q), g.c, g.s);
        }
        team.sync();
      }
    }
  }
}

}  // namespace tle
