// The vjp of lu_solve.h without `adjoint`. The inputs are the factors, the pivots, X's cotangent G
// and X. With Z = U^-H G and Y = L^-H Z, the factors get -Y (U X)^H below the diagonal and -Z X^H
// elsewhere, and B gets P Y.
#pragma once

#include "algorithms/pivots.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/substitution.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuSolveBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), int(n), (n,k), (n,k) -> (n,n), (n,k)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> lu{memory, p.n, p.n}, g{memory, p.n, p.k}, x{memory, p.n, p.k}, ux{memory, p.n, p.k};
  Matrix<T> outer{memory, p.n, p.n}, result{memory, p.n, p.n};
  Vector<R> swaps{memory, p.n};

  constexpr LuSolveBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu, swaps, g, x, result, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    const Mask<R> valid = read_pivots(team, swaps, p.n),
                  finite = is_finite(largest_entry(team, lu));
    assign(team, outer, [&](int i, int j) { return i <= j ? lu(i, j) : zero<T>(); });
    multiply(team, outer, x, ux);
    if constexpr (is_complex<T>) assign(team, lu, [&](int i, int j) { return conj(lu(i, j)); });
    solve_lower(team, lu.transposed(), g, Diagonal::kStored);
    multiply(team, g, Adjoint<T>(x), result);
    solve_upper(team, lu.transposed(), g, Diagonal::kUnit);
    multiply(team, g, Adjoint<T>(ux), outer);
    assign(team, result, [&](int i, int j) { return i > j ? -outer(i, j) : -result(i, j); });
    exchange_rows(team, g, swaps, true);
    clear_where(team, unused, result);
    clear_where(team, unused, g);
    return select(unused, R(0), info_of(valid && finite, first_zero_pivot(lu)));
  }
};

}  // namespace tle
