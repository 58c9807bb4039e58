// X with A^H X = B.
#pragma once

#include "algorithms/lu_adjoint.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SolveAdjoint {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,k) -> (n,k), info", "", Split::kColumns};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kSolve;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, b{memory, p.n, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr SolveAdjoint(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, b, b}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    return lu_solve_adjoint(team, a, swaps, b);
  }
};

}  // namespace tle
