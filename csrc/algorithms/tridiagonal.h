// Householder tridiagonalization and the implicit symmetric QR iteration (Golub and Van Loan,
// Matrix Computations, section 8.3).
#pragma once

#include "algorithms/householder.h"
#include "algorithms/prepare.h"
#include "algorithms/rotation.h"
#include "algorithms/window.h"

namespace tle {

// The eigenvalue of [[a, b], [b, c]] that is closer to c: Wilkinson's shift.
template <class R>
TLE_OP R wilkinson_shift(R a, R b, R c) {
  const R half_gap = (a - c) * R(0.5);
  const R sum = abs(half_gap) + hypotenuse(half_gap, b);
  return c - b * (b / nonzero(select(half_gap < R(0), -sum, sum)));
}

template <class T>
struct Tridiagonal {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Vector<R> e{memory, n}, cosines{memory, n}, sines{memory, n};
  Vector<T> tau{memory, n}, w{memory, n};

  constexpr Tridiagonal(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // Diagonalizes the Hermitian matrix a, whose norm is moderate (prepare.h). The eigenvalues go
  // to d and, if wanted, the eigenvectors to v, which must hold the identity unless a is diagonal.
  // Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, Matrix<T> a, Vector<R> d, Matrix<T> v, bool vectors,
                       Effort effort) const {
    reduce(team, a);
    for (int k : team.share(0, n)) {
      d[k] = real(a(k, k));
      e[k] = k + 1 < n ? real(a(k + 1, k)) : R(0);
    }
    team.sync();
    if (vectors) accumulate_reflectors(team, a, tau, v);

    const R norm = max(largest_of(d), largest_of(e));
    team.sync();
    for (int sweep = 0;; ++sweep) {
      Deflation<R>(n, sweep, 0.5, norm).apply(team, d, e);
      const Window<R> window(n, 1, [&](int k) { return e[k] != R(0); });
      team.sync();
      if (window.last == 0 || sweep == allowed(effort, max_sweeps(n))) return window.open();
      if (team.leader()) chase(window, d);
      team.sync();
      if (vectors) rotate_columns(team, v, cosines, sines, window.first, window.last);
    }
  }

  // a <- Q^H a Q, real and tridiagonal, with the reflectors of Q below the subdiagonal.
  template <class Team>
  TLE_FN void reduce(Team team, Matrix<T> a) const {
    for (int k = 0; k + 1 < n; ++k) {
      const Vector<T> stored = a.col(k).from(k + 1);
      const Matrix<T> rest = a.from(k + 1, k + 1);
      const auto v = [&](int i) { return i == 0 ? one<T>() : stored[i]; };
      make_reflector(team, stored, tau[k]);

      // With p = tau A v and w = p - conj(tau) (v^H p) v / 2, H^H A H = A - v w^H - w v^H.
      share_in_blocks<T>(team, rest.rows, [&](int i, auto height) {
        T sum[height];
        for (int r = 0; r < height; ++r) sum[r] = rest(i + r, 0);
        for (int j = 1; j < rest.cols; ++j) {
          for (int r = 0; r < height; ++r) sum[r] = plus_product(sum[r], rest(i + r, j), stored[j]);
        }
        for (int r = 0; r < height; ++r) w[i + r] = tau[k] * sum[r];
      });
      team.sync();
      T inner = w[0];
      for (int i = 1; i < rest.rows; ++i) inner = plus_product(inner, conj(stored[i]), w[i]);
      const R half = real(conj(tau[k]) * inner) * R(0.5);
      team.sync();
      for (int i : team.share(0, rest.rows)) w[i] = w[i] - half * v(i);
      team.sync();
      for (int i : team.share(0, rest.rows)) {
        const T vi = v(i), wi = w[i];
        rest(i, 0) = minus_product(rest(i, 0), vi, conj(w[0])) - wi;
        for (int j = 1; j < rest.cols; ++j) {
          rest(i, j) =
              minus_product(minus_product(rest(i, j), vi, conj(w[j])), wi, conj(stored[j]));
        }
      }
      team.sync();
    }
  }

  // One sweep with Wilkinson's shift. Its rotations are kept for the eigenvectors.
  TLE_FN void chase(const Window<R>& window, Vector<R> d) const {
    R before = 0, coupling = 0, corner = 0;
    for (int k = window.first; k < window.last; ++k) {
      const auto at_end = window.hi == R(k + 1);
      before = select(at_end, d[k], before);
      coupling = select(at_end, e[k], coupling);
      corner = select(at_end, d[k + 1], corner);
    }
    const R shift = wilkinson_shift(before, coupling, corner);

    R x = 0, bulge = 0;
    for (int k = window.first; k < window.last; ++k) {
      const auto starts = window.starts_at(k), moves = window.rotates(k);
      const Givens<R> g(select(starts, d[k] - shift, x),
                        select(starts, e[k], select(moves, bulge, R(0))));
      if (k > window.first) e[k - 1] = select(moves && !starts, g.r, e[k - 1]);
      const R t = (d[k + 1] - d[k]) * g.s + R(2) * g.c * e[k];
      d[k] = d[k] + g.s * t;
      d[k + 1] = d[k + 1] - g.s * t;
      e[k] = x = g.c * t - e[k];
      bulge = g.s * e[k + 1];
      e[k + 1] = g.c * e[k + 1];
      cosines[k] = g.c;
      sines[k] = g.s;
    }
  }
};

}  // namespace tle
