// Systems with one triangle of a matrix, which may be singular or not finite.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"

namespace tle {

// b <- L^-1 b, L being the lower triangle of l, with ones on the diagonal if `unit`. Returns
// `info`.
template <class Team, class T>
TLE_FN Real<T> checked_solve_lower(Team team, Matrix<T> l, Matrix<T> b, bool unit) {
  if (unit) {
    TLE_UNROLL for (int i : team.share(0, l.rows)) l(i, i) = one<T>();
    team.sync();
  }
  const auto finite = is_finite(largest_entry(team, l, Part::kLower));
  solve_lower(team, l, b, Diagonal::kStored);
  return info_of(finite, first_zero_pivot(l));
}

template <class Team, class T>
TLE_FN void conjugate(Team team, Matrix<T> a) {
  if constexpr (is_complex<T>) {
    team.sync();
    assign(team, a, [&](int i, int j) { return conj(a(i, j)); });
  }
}

// b <- T^-1 b for a triangle T of a or, with `cholesky`, b <- (L L^H)^-1 b for the lower one, which
// leaves a conjugated. Returns `info`.
template <class Team, class T>
TLE_FN Real<T> solve_triangular(Team team, Matrix<T> a, Matrix<T> b, bool upper, bool unit,
                                bool cholesky) {
  if (upper) return checked_solve_lower(team, a.reversed(), b.upside_down(), unit);
  const Real<T> info = checked_solve_lower(team, a, b, unit);
  if (cholesky) {
    conjugate(team, a);
    solve_upper(team, a.transposed(), b, Diagonal::kStored);
  }
  return info;
}

}  // namespace tle
