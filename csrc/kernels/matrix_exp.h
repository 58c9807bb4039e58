// The matrix exponential.
#pragma once

#include "algorithms/exponential.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct MatrixExp {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Exponential<T, false> exponential{memory, p.n};

  constexpr MatrixExp(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {exponential.a.value, exponential.x.value}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    return info_of(exponential.solve(team), R(0));
  }
};

}  // namespace tle
