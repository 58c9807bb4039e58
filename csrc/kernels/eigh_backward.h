// The vjp of torch_linalg_ext/_ops/eigh.py in one pass. `info` reports a failed phase check, and
// the integer that a warning of ties is due.
#pragma once

#include "algorithms/hermitian_turns.h"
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
      "check_phase report_ties with_values"};
  static constexpr Family family = Family::kSpectral;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  static constexpr int kWithValues = signature.flag("with_values");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, g_values{memory, p.n}, due{memory, 1};
  Ties<R> ties{memory, p.n, p.n};
  Matrix<R> terms{memory, p.n, p.n};
  ClusterFits<R> fits{memory, p.n};

  constexpr EighBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, g, g_values, work, due}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto depends =
        keep_pivots_real(team, v, g, R(0), [&](int j) { return imag(dot(v.col(j), g.col(j))); });
    multiply(team, Adjoint<T>(v), g, work);
    const Turns<T, R> turns{work, terms, values, g_values, ties.tolerance, near_gap(values)};
    const bool any_near = any(has_close_neighbours(values, turns.reach));
    if (any_near) {
      ties.measure(team, values, [&](int k, int i) { return abs2(v(k, i)); });
      turns.measure_terms(team, [&](int i, int j) { return size_of_terms(v.col(i), g.col(j)); });
    }
    const R found = hermitian_turns(team, turns, fits, any_near, p.has(kWithValues));
    report_unless_failed(team, any_near, found, v, due);
    multiply(team, v, work, g);
    multiply(team, g, Adjoint<T>(v), work);
    mirror_lower(team, work);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }
};

}  // namespace tle
