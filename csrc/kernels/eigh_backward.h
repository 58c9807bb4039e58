// The vjp of torch_linalg_ext/_ops/eigh.py in one pass. `info` reports a failed phase check, and
// the integer that a tie was held fixed.
#pragma once

#include "algorithms/eigenbasis_cotangent.h"
#include "algorithms/phase.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/ties.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct EighBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(n,n), real(n), (n,n), real(n) -> (n,n), int() ?report_ties, info",
      "check_phase report_ties"};
  static constexpr Family family = Family::kSpectral;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, g_values{memory, p.n}, held{memory, 1};
  Ties<R> ties{memory, p.n, p.n};

  constexpr EighBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, g, g_values, work, held}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto depends =
        keep_pivots_real(team, v, g, R(0), [&](int j) { return imag(dot(v.col(j), g.col(j))); });
    multiply(team, Adjoint<T>(v), g, work);
    const R bound = tie_tolerance(values);
    const R any_held = any(has_close_neighbours(values, bound)) ? drop_ties(team, bound) : R(0);
    if (team.leader()) held[0] = any_held;
    divide_turns_by_gaps(team, values, g_values, work);
    multiply(team, v, work, g);
    multiply(team, g, Adjoint<T>(v), work);
    mirror_lower(team, work);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }

  template <class Team>
  TLE_FN R drop_ties(Team team, R bound) const {
    ties.measure(team, values, [&](int k, int i) { return abs2(v(k, i)); });
    return clear_tied_turns(team, ties, values, bound, v, g, work);
  }
};

}  // namespace tle
