// X with A X = B, or with `adjoint` A^H X = B, from the outputs of lu_factor.h. A pivot that names
// no row gives NaN.
#pragma once

#include "algorithms/pivots.h"
#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuSolve {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), int(n), (n,k) -> (n,k)", "adjoint", Split::kColumns};
  static constexpr int kAdjoint = signature.flag("adjoint");
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> lu{memory, p.n, p.n}, b{memory, p.n, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr LuSolve(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu, swaps, b, b}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const Mask<R> valid = read_pivots(team, swaps, p.n),
                  finite = is_finite(largest_entry(team, lu));
    if (p.has(kAdjoint)) {
      if constexpr (is_complex<T>) assign(team, lu, [&](int i, int j) { return conj(lu(i, j)); });
      solve_lower(team, lu.transposed(), b, Diagonal::kStored);
      solve_upper(team, lu.transposed(), b, Diagonal::kUnit);
      exchange_rows(team, b, swaps, true);
    } else {
      exchange_rows(team, b, swaps, false);
      solve_lower(team, lu, b, Diagonal::kUnit);
      solve_upper(team, lu, b, Diagonal::kStored);
    }
    return info_of(valid && finite, first_zero_pivot(lu));
  }
};

}  // namespace tle
