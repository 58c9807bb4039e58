// The vjp of torch_linalg_ext/_ops/eigh.py in one pass. `info` reports a failed phase check.
#pragma once

#include "algorithms/phase.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct EighBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n), (n,n), real(n) -> (n,n), info",
                                       "check_phase"};
  static constexpr Family family = Family::kSpectral;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, g_values{memory, p.n};

  constexpr EighBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, g, g_values, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto depends =
        keep_pivots_real(team, v, g, R(0), [&](int j) { return imag(dot(v.col(j), g.col(j))); });
    const R tolerance = tie_tolerance(values);
    multiply(team, Adjoint<T>(v), g, work);
    assign(team, g, [&](int i, int j) {
      const T skew = (work(i, j) - conj(work(j, i))) * R(0.5);
      return i == j ? T(g_values[i]) : divide_unless_tied(skew, values[j] - values[i], tolerance);
    });
    multiply(team, v, g, work);
    multiply(team, work, Adjoint<T>(v), g);
    mirror_lower(team, g);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }
};

}  // namespace tle
