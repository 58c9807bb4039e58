// Makes the pivot of each column real and positive, and returns the factors that did it. The
// columns are ATen's vectors, of about unit length.
#pragma once

#include "algorithms/order.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct OrientColumns {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n) -> (m,n), (n)"};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even{0.1, 0.1, 0.1};  // ATen takes nine ops for it
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.m, p.n};
  Vector<T> factors{memory, p.n};

  constexpr OrientColumns(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, v, factors}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    TLE_UNROLL for (int j : team.share(0, p.n)) factors[j] = orient(v.col(j));
    team.sync();
    return R(0);
  }
};

}  // namespace tle
