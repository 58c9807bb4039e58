// The derivative of the exponential at A in the direction E. It is zero where E is, whatever A.
#pragma once

#include "algorithms/exponential.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct MatrixExpFrechet {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n) -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Exponential<T, true> exponential{memory, p.n};
  Matrix<T> a = exponential.a.value, e = exponential.a.tangent;

  constexpr MatrixExpFrechet(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, e, exponential.x.tangent}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    clear_where(team, is_unused(team, e), a);
    return info_of(exponential.solve(team), R(0));
  }
};

}  // namespace tle
