// P A = L U, as LAPACK stores it: both factors in one matrix, and the swaps counted from 1.
#pragma once

#include "algorithms/lu.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuFactor {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n) -> (m,n), int(min(m,n)), info"};
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.n};
  Vector<R> swaps{memory, p.shorter()};

  constexpr LuFactor(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, a, swaps}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    assign(team, swaps.as_column(), [&](int k, int) { return swaps[k] + R(1); });
    return info_of(finite, first_zero_pivot(a));
  }
};

}  // namespace tle
