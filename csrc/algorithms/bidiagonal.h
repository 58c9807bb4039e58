// Householder bidiagonalization and the Golub-Kahan SVD iteration (Golub and Van Loan, Matrix
// Computations, sections 5.4.8 and 8.6.3).
#pragma once

#include "algorithms/householder.h"
#include "algorithms/zero_shift.h"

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

  // a w^T = u diag(d) w^T, old w on the left, for a tall matrix whose norm is moderate (prepare.h);
  // d is unsorted and of either sign. In the `orthogonal` lanes the columns are that already, in
  // descending length; in the others w is the identity. Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, Matrix<T> a, Matrix<T> u, Vector<R> d, Matrix<T> w, bool vectors,
                       Mask<R> orthogonal, Effort effort) const {
    reduce(team, a, d, orthogonal);
    if (vectors) {
      form_q(team, a, left_tau, 0, u);
      accumulate_reflectors(team, a.transposed(), right_tau, w);
    }

    const R norm = max(largest_of(d), largest_of(e));
    Window<R> window(n, 1, [&](int) { return !orthogonal; });
    Mask<R> delicate = is_ill_conditioned(window, d, e);
    team.sync();
    for (int sweep = 0;; ++sweep) {
      Deflation<R> deflation(n, sweep, 1, norm);
      deflation.spare(delicate);
      deflation.apply(team, d, e);
      if (any(delicate)) {
        if (team.leader()) deflate_relatively(d, e, window.last, delicate);
        team.sync();
      }
      window = Window<R>(n, 1, [&](int k) { return e[k] != R(0); });
      delicate = delicate && window.open();
      const Mask<R> unshifted =
          any(delicate) ? delicate && is_ill_conditioned(window, d, e) : delicate;
      team.sync();
      if (window.last == 0 || sweep == allowed(effort, max_sweeps(n))) return window.open();
      if (team.leader()) {
        chase(window.only(!unshifted), d);
        if (any(unshifted)) {
          chase_without_shift(window.only(unshifted), d, e, {left_c, left_s, right_c, right_s});
        }
      }
      team.sync();
      if (vectors) {
        rotate_columns(team, u, left_c, left_s, window.first, window.last);
        rotate_columns(team, w, right_c, right_s, window.first, window.last);
      }
    }
  }

  // Sets d and e, and leaves the reflectors in a. Of orthogonal columns, only rounding is left to
  // the right of the diagonal. It is dropped, because a reflector would mix the columns.
  template <class Team>
  TLE_FN void reduce(Team team, Matrix<T> a, Vector<R> d, Mask<R> orthogonal) const {
    for (int k = 0; k < n; ++k) {
      clear_first_column(team, a.from(k, k), left_tau[k]);
      if (k + 1 == n) break;
      if (any(orthogonal)) {
        for (int j : team.share(k + 1, n)) a(k, j) = select(orthogonal, zero<T>(), a(k, j));
        team.sync();
      }
      clear_first_column(team, a.from(k, k + 1).transposed(), right_tau[k]);
    }
    for (int k : team.share(0, n)) {
      d[k] = real(a(k, k));
      e[k] = k + 1 < n ? real(a(k, k + 1)) : R(0);
    }
    team.sync();
  }

  // One sweep, shifted by the smaller singular value of the last 2x2 block (Demmel and Kahan,
  // "Accurate singular values of bidiagonal matrices", 1990). Its rotations are kept for the
  // vectors. A tiny diagonal entry would swallow the bulge, but a block with one is
  // ill-conditioned.
  TLE_FN void chase(const Window<R>& window, Vector<R> d) const {
    R before = 0, coupling = 0, corner = 0;
    for (int k = window.first; k < window.last; ++k) {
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
