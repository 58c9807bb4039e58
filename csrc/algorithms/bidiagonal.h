// Householder bidiagonalization and the Golub-Kahan SVD iteration (Golub and Van Loan, Matrix
// Computations, sections 5.4.8 and 8.6.3).
#pragma once

#include "algorithms/householder.h"
#include "algorithms/rotation.h"
#include "algorithms/window.h"

namespace tle {

template <class T>
struct Bidiagonal {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Vector<R> e{memory, n};
  Vector<R> left_c{memory, n}, left_s{memory, n}, right_c{memory, n}, right_s{memory, n};
  Vector<T> left_tau{memory, n}, right_tau{memory, n};

  constexpr Bidiagonal(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // a = u diag(d) w^T, for a tall matrix whose norm is near 1; d is unsorted and of either sign.
  // Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, Matrix<T> a, Matrix<T> u, Vector<R> d, Matrix<T> w,
                       bool vectors) const {
    for (int k = 0; k < n; ++k) {
      clear_first_column(team, a.from(k, k), left_tau[k]);
      if (k + 1 < n) clear_first_column(team, a.from(k, k + 1).transposed(), right_tau[k]);
    }
    for (int k : team.share(0, n)) {
      d[k] = real(a(k, k));
      e[k] = k + 1 < n ? real(a(k, k + 1)) : R(0);
    }
    team.sync();
    if (vectors) {
      form_q(team, a, left_tau, 0, u);
      form_q(team, a.transposed(), right_tau, 1, w);
    }

    for (int sweep = 0;; ++sweep) {
      const Deflation<R> deflation(n, sweep, 1);
      deflation.apply(team, d, e);
      const Window<R> window(n, 1, [&](int k) { return e[k] != R(0); });
      team.sync();
      if (window.last == 0 || sweep == max_sweeps(n)) return window.open();
      if (team.leader()) chase(window, d, deflation.floor);
      team.sync();
      if (vectors) {
        rotate_columns(team, u, left_c, left_s, window.first, window.last);
        rotate_columns(team, w, right_c, right_s, window.first, window.last);
      }
    }
  }

  // One sweep, shifted by the smaller singular value of the last 2x2 block (Demmel and Kahan,
  // "Accurate singular values of bidiagonal matrices", 1990). Its rotations are kept for the
  // vectors.
  TLE_FN void chase(const Window<R>& window, Vector<R> d, R floor) const {
    R before = 0, coupling = 0, corner = 0;
    for (int k = window.first; k < window.last; ++k) {
      // A zero on the diagonal would swallow the bulge. Raising it to the floor is within the
      // backward error, and spares the lanes a second kind of sweep.
      d[k] = select(window.rotates(k) && abs(d[k]) < floor, floor, d[k]);
      const auto at_end = window.hi == R(k + 1);
      before = select(at_end, d[k], before);
      coupling = select(at_end, e[k], coupling);
      corner = select(at_end, d[k + 1], corner);
    }
    before = abs(before), corner = abs(corner);
    const R twice_larger =
        sqrt(abs2(before + corner) + abs2(coupling)) + sqrt(abs2(before - corner) + abs2(coupling));
    const R shift = R(2) * before * corner / nonzero(twice_larger);

    R x = 0, bulge = 0;
    for (int k = window.first; k < window.last; ++k) {
      const auto starts = window.starts_at(k), moves = window.rotates(k);
      const Givens<R> right(select(starts, (d[k] - shift) * (d[k] + shift), x),
                            select(starts, d[k] * e[k], select(moves, bulge, R(0))));
      if (k > window.first) e[k - 1] = select(moves && !starts, right.r, e[k - 1]);
      rotate(d[k], e[k], right.c, right.s);
      const Givens<R> left(d[k], right.s * d[k + 1]);
      d[k] = left.r;
      d[k + 1] = right.c * d[k + 1];
      rotate(e[k], d[k + 1], left.c, left.s);
      x = e[k];
      bulge = left.s * e[k + 1];
      e[k + 1] = left.c * e[k + 1];
      left_c[k] = left.c, left_s[k] = left.s;
      right_c[k] = right.c, right_s[k] = right.s;
    }
  }
};

}  // namespace tle
