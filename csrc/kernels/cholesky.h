// L with A = L L^H, from A's lower triangle.
#pragma once

#include "algorithms/cholesky.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Cholesky {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n), info"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kCholesky;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};

  constexpr Cholesky(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, a}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    return cholesky_factor(team, a);
  }
};

}  // namespace tle
