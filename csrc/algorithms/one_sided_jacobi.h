// The one-sided Jacobi method of Hestenes (Golub and Van Loan, Matrix Computations, section 8.6.4).
#pragma once

#include "algorithms/exponents.h"
#include "algorithms/rotation.h"

namespace tle {

// The squared length below which a column is the noise that is left in place of a zero one. Such a
// column can shrink for ever without becoming orthogonal. Scaling the rows and the columns of a
// well-conditioned matrix gives no singular value below least^2 / largest, of its nonzero entries.
template <class T>
TLE_FN Real<T> noise_floor(Matrix<T> a) {
  using R = Real<T>;
  using L = Limits<R>;
  R largest = L::root_min, least = 1 / L::root_min;
  TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
      const R size = peak(a(i, j));
      largest = max(largest, size);
      least = select(size > R(0), min(least, size), least);
    }
  }
  least = min(least, largest);
  return max(abs2(least * (least / largest) * R(L::ulp * L::ulp)), R(L::min / L::ulp));
}

// Rotates the columns of the chosen lanes of a, whose norm is moderate (prepare.h), until they are
// orthogonal. If wanted, w follows, so that a w^T stays the same. Returns the lanes that did not
// converge. With kLarge, the longer column of a pair comes first.
template <bool kLarge, class Team, class T>
TLE_FN Mask<Real<T>> orthogonalize_columns(Team team, Matrix<T> a, Matrix<T> w, bool vectors,
                                           Mask<Real<T>> chosen, int sweeps) {
  using R = Real<T>;
  // The squared cosine that rounding in an inner product can cause.
  const R tolerance = R(Limits<R>::ulp * Limits<R>::ulp) * R(a.rows + 1);
  const R floor = select(chosen, noise_floor(a), R(Limits<R>::infinity));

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
        // These are squares already, so they are scaled before they are multiplied.
        const R down = reciprocal_power_of_two(max(pp, qq)), shorter = min(pp, qq);
        const T coupling = pq * down;
        const auto coupled = shorter > floor &&
                             real(conj(coupling) * pq) > tolerance * shorter * (max(pp, qq) * down);
        if (!any(coupled)) continue;
        open = open || coupled;
        JacobiRotation<T> g((qq - pp) * R(0.5) * down, coupling, coupled);
        if (kLarge) g.exchange(qq > pp);
        team.sync();
        TLE_UNROLL for (int i : team.share(0, a.rows)) rotate(a(i, p), a(i, q), g.c, g.s);
        if (vectors) {
          TLE_UNROLL for (int i : team.share(0, w.rows)) rotate(w(i, p), w(i, q), g.c, conj(g.s));
        }
        team.sync();
      }
    }
    if (any(open) && sweep < sweeps) continue;
    team.sync();
    return open;
  }
}

}  // namespace tle
