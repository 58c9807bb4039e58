// X with A X = B.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/prepare.h"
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
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    permute_rows(team, b, swaps);
    solve_lower(team, a, b, Diagonal::kUnit);
    solve_upper(team, a, b, Diagonal::kStored);
    return info_of(finite, first_zero_pivot(a));
  }
};

}  // namespace tle
