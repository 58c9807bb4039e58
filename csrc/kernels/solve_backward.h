// The vjp of solve in one pass: gB = A^-H gX and gA = -gB X^H.
#pragma once

#include "algorithms/lu_adjoint.h"
#include "algorithms/product.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SolveBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,k), (n,k) -> (n,n), (n,k)"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kSolveBackward;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, g{memory, p.n, p.k}, x{memory, p.n, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr SolveBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, g, x, a, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    const R info = lu_solve_adjoint(team, a, swaps, g);
    assign(team, x, [&](int i, int j) { return -x(i, j); });
    multiply(team, g, Adjoint<T>(x), a);
    clear_where(team, unused, a);
    clear_where(team, unused, g);
    return select(unused, R(0), info);
  }
};

}  // namespace tle
