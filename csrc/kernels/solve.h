// X with A X = B.
#pragma once

#include "algorithms/lu.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Solve {
  using R = Real<T>;
  static constexpr Family family = Family::kColumns;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, b{memory, p.n, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr Solve(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.input(b);
    layout.output(b);
    layout.returns_info = true;
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    return lu_solve(team, a, swaps, b);
  }
};

}  // namespace tle
