// X with A X = B, from the outputs of lu_factor.h. A swap that LAPACK could not have made gives
// NaN.
#pragma once

#include "algorithms/lu.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuSolve {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), int(n), (n,k) -> (n,k)", "", Split::kColumns};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> lu{memory, p.n, p.n}, b{memory, p.n, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr LuSolve(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu, swaps, b, b}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    R info = first_zero_pivot(lu);
    TLE_UNROLL for (int k = 0; k < p.n; ++k) {
      info = select(swaps[k] > R(k) && swaps[k] <= R(p.n), info, R(k + 1));
    }
    team.sync();
    assign(team, swaps.as_column(),
           [&](int k, int) { return select(info == R(0), swaps[k] - R(1), R(k)); });
    lu_substitute(team, lu, swaps, b);
    return info;
  }
};

}  // namespace tle
