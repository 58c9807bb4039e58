// The vjp of torch_linalg_ext/_ops/polar.py in one pass, from U, S, Vh and the cotangents of Q and
// P. With M = U^H gQ V and G = V^H gP V made Hermitian, U^H gA V has the entries
// G[i, j] + (M[i, j] - conj M[j, i] + (s[i] - s[j]) G[i, j]) / (s[i] + s[j]).
#pragma once

#include "algorithms/singular_vectors.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct PolarBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), real(n), (n,n), (m,n), (n,n) -> (m,n)",
                                       "stretch proper"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kStretch = signature.flag("stretch"), kProper = signature.flag("proper");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> u{memory, p.m, p.n}, vh{memory, p.n, p.n}, gq{memory, p.m, p.n}, gp{memory, p.n, p.n};
  Matrix<T> turned{memory, p.m, p.n}, along{memory, p.n, p.n};
  Vector<R> s{memory, p.n}, swaps{memory, p.n};
  Ties<R> ties{memory, p.n, p.longer()};

  constexpr PolarBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {u, s, vh, gq, gp, gq}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R bound = tie_tolerance(s);
    const int last = p.n - 1;
    // The least sum of two values is twice the last, or a gap to it once its sign has changed.
    const bool close =
        last >= 0 && any(s[last] + s[last] <= bound ||
                         (p.has(kProper) && last > 0 ? s[last - 1] - s[last] <= bound : bound < 0));
    if (close) ties.measure(team, s, u, vh.transposed());
    const auto vanishes = [&](int i, int j) {
      return close ? ties.tied(i, j, abs(s[i] + s[j])) : R(0) > R(0);
    };
    if (p.has(kProper)) make_proper(team, u, s, vh, along, swaps);
    if (p.has(kStretch)) {
      multiply(team, vh, gp, along);
      multiply(team, along, Adjoint<T>(vh), gp);
    }
    multiply(team, gq, Adjoint<T>(vh), turned);
    multiply(team, Adjoint<T>(u), turned, along);

    const Matrix<T> inner = gp;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) {
        const T mean = (gp(i, j) + conj(gp(j, i))) * R(0.5);
        const T torque = along(i, j) - conj(along(j, i)) + mean * (s[i] - s[j]);
        const T turn = select(vanishes(i, j), zero<T>(), over_gap(torque, s[i] + s[j]));
        inner(j, i) = conj(mean - turn);
        inner(i, j) = mean + turn;
      }
    }
    team.sync();

    if (p.m == p.n) {
      multiply(team, u, inner, turned);
    } else {
      leave_span(team, u, along, s, turned, [&](int j, R, R) { return vanishes(j, j); });
      add_within_span(team, u, inner, turned);
    }
    multiply(team, turned, vh, gq);
    return R(0);
  }
};

}  // namespace tle
