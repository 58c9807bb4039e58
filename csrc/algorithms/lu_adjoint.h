// Solving with A^H by the factors of A itself. Those of A^H would have other pivots, and may be
// singular or lose digits where A's own have served.
#pragma once

#include "algorithms/lu.h"

namespace tle {

// b <- A^-H b, leaving the factors of conj(A) in a. Returns `info`.
template <class Team, class T>
TLE_FN Real<T> lu_solve_adjoint(Team team, Matrix<T> a, Vector<Real<T>> swaps, Matrix<T> b) {
  const auto finite = is_finite(largest_entry(team, a));
  if constexpr (is_complex<T>) assign(team, a, [&](int i, int j) { return conj(a(i, j)); });
  lu_factor(team, a, swaps);
  solve_lower(team, a.transposed(), b, Diagonal::kStored);
  solve_upper(team, a.transposed(), b, Diagonal::kUnit);
  unpermute_rows(team, b, swaps);
  const Real<T> info = info_of(finite, first_zero_pivot(a));
  team.sync();
  return info;
}

}  // namespace tle
