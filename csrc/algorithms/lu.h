// LU factorization with partial pivoting (Golub and Van Loan, Matrix Computations, section 3.4).
#pragma once

#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"
#include "core/vector.h"

namespace tle {

// Overwrites a, of any shape, with L and U, where P A = L U; there is a swap for each diagonal
// entry. A zero pivot is kept, with zeros below it.
//
// The multipliers come from a true division and the products are rounded before they are
// subtracted, so that rows like (1, 2) and (3, 6) cancel exactly and are reported as singular.
template <class Team, class T>
TLE_FN void lu_factor(Team team, Matrix<T> a, Vector<Real<T>> swaps) {
  TLE_UNROLL for (int k = 0; k < swaps.size; ++k) {
    const Real<T> partner = argmax(a.col(k), k);
    team.sync();
    if (team.leader()) swaps[k] = partner;
    swap_rows(team, a, k, partner);
    team.sync();
    rank_one_update(team, a.col(k).from(k + 1), Divisor<T>(nonzero(a(k, k))), a.row(k).from(k + 1),
                    a.from(k + 1, k + 1));
  }
}

// b <- A^-1 b, given A's factors.
template <class Team, class T>
TLE_FN void lu_substitute(Team team, Matrix<T> lu, Vector<Real<T>> swaps, Matrix<T> b) {
  permute_rows(team, b, swaps);
  solve_lower(team, lu, b, Diagonal::kUnit);
  solve_upper(team, lu, b, Diagonal::kStored);
}

// b <- A^-1 b, leaving the factors in a. Returns `info`.
template <class Team, class T>
TLE_FN Real<T> lu_solve(Team team, Matrix<T> a, Vector<Real<T>> swaps, Matrix<T> b) {
  const auto finite = is_finite(largest_entry(team, a));
  lu_factor(team, a, swaps);
  lu_substitute(team, a, swaps, b);
  return info_of(finite, first_zero_pivot(a));
}

// det P.
template <class R>
TLE_FN R permutation_sign(Vector<R> swaps) {
  R sign = 1;
  TLE_UNROLL for (int k = 0; k < swaps.size; ++k) sign = select(swaps[k] == R(k), sign, -sign);
  return sign;
}

// x <- x L^-1 P: the last step of the inverse and of the adjugate.
template <class Team, class T>
TLE_FN void divide_by_lower_factor(Team team, Matrix<T> lu, Vector<Real<T>> swaps, Matrix<T> x) {
  solve_upper(team, lu.transposed(), x.transposed(), Diagonal::kUnit);
  unpermute_rows(team, x.transposed(), swaps);
}

// x <- U^-1 L^-1 P. Solving for its rows keeps I - X A small, as LAPACK's getri does.
template <class Team, class T>
TLE_FN void lu_invert(Team team, Matrix<T> lu, Vector<Real<T>> swaps, Matrix<T> x) {
  TLE_UNROLL for (int j = 0; j < lu.rows; ++j) {
    const Divisor<T> pivot(lu(j, j));
    TLE_UNROLL for (int i : team.share(0, lu.rows)) {
      T sum = i == j ? one<T>() : zero<T>();
      TLE_UNROLL for (int k = i; k < j; ++k) sum = minus_product(sum, x(i, k), lu(k, j));
      x(i, j) = i <= j ? sum / pivot : sum;
    }
  }
  team.sync();
  divide_by_lower_factor(team, lu, swaps, x);
}

}  // namespace tle
