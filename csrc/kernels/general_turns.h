// The rule of algorithms/general_turns.h alone, for the formulas. The integer says that a
// warning is due.
#pragma once

#include "algorithms/general_turns.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct GeneralTurns {
  using R = Real<T>;
  static constexpr Signature signature{
      "(n,n), real(n,n), (n), (n), real(n), (n,n), real(n,n) -> (n,n), int()", "with_values"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kWithValues = signature.flag("with_values");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> x{memory, p.n, p.n};
  Matrix<R> terms{memory, p.n, p.n};
  Vector<T> values{memory, p.n}, g{memory, p.n};
  Vector<R> tolerance{memory, p.n}, due{memory, 1};
  Tap<T> tap{memory, p.n};

  constexpr GeneralTurns(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {x, terms, values, g, tolerance, tap.y, tap.overlaps, x, due};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R reach = max(near_gap(values), R(2) * largest_modulus(tolerance));
    const Turns<T, T> turns{x, terms, values, g, tolerance, reach};
    const bool any_near = any(has_close_pair(team, values, reach));
    const R found = general_turns(team, turns, tap, any_near, p.has(kWithValues));
    if (team.leader()) due[0] = found;
    return R(0);
  }
};

}  // namespace tle
