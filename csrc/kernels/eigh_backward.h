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
  static constexpr Family family = Family::kSpectral;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, g_values{memory, p.n};

  constexpr EighBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(v);
    layout.input(values, 1);
    layout.input(g);
    layout.input(g_values, 1);
    layout.output(g);
    layout.returns_info = true;
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto depends = keep_pivots_real(
        team, v, g, R(0), [&](int j) { return imag(inner_product(v.col(j), g.col(j))); });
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
