// LU factorization with partial pivoting (Golub and Van Loan, Matrix Computations, section 3.4).
#pragma once

#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"
#include "core/vector.h"

namespace tle {

// Eliminates columns first to last - 1, and touches no others.
template <bool kInBlocks = false, class Team, class T>
TLE_FN void eliminate(Team team, Matrix<T> a, Vector<Real<T>> swaps, int first, int last) {
  TLE_UNROLL for (int k = first; k < (last < swaps.size ? last : swaps.size); ++k) {
    const Real<T> partner = argmax(a.col(k), k);
    team.sync();
    if (team.leader()) swaps[k] = partner;
    if constexpr (kInBlocks) {
      swap_rows_in_blocks(a.first_cols(last).from(0, first), swaps, k, k + 1, 1);
    } else {
      swap_rows(team, a, k, partner);
    }
    team.sync();
    rank_one_update(team, a.col(k).from(k + 1), Divisor<T>(nonzero(a(k, k))), a.row(k).from(k + 1),
                    a.first_cols(last).from(k + 1, k + 1));
  }
}

// b <- L^-1 b for a unit L, rounding as `eliminate` does.
template <class T>
__attribute__((noinline)) void eliminate_beside(Matrix<T> l, Matrix<T> b) {
  if (l.rows < 2) return;
  const int h = l.rows > 4 ? halfway(l.rows) : l.rows / 2;
  eliminate_beside(corner(l, h, h), corner(b, h, b.cols));
  subtract_matrix_product<true>(l.from(h, 0).first_cols(h), b, b.from(h, 0));
  eliminate_beside(l.from(h, h), b.from(h, 0));
}

// `eliminate` by halves (Toledo, "Locality of reference in LU decomposition with partial pivoting",
// 1997), for a matrix that is not wide.
template <class T>
__attribute__((noinline)) void eliminate_by_halves(Matrix<T> a, Vector<Real<T>> swaps, int first,
                                                   int last) {
  if (last - first <= 4) return eliminate<true>(Solo(), a, swaps, first, last);
  const int h = halfway(last - first), middle = first + h;
  eliminate_by_halves(a, swaps, first, middle);
  swap_rows_in_blocks(a.first_cols(last).from(0, middle), swaps, first, middle, 1);
  const Matrix<T> right = a.first_cols(last).from(first, middle);
  eliminate_beside(corner(a.from(first, first), h, h), corner(right, h, right.cols));
  subtract_matrix_product<true>(a.from(middle, first).first_cols(h), right, right.from(h, 0));
  eliminate_by_halves(a, swaps, middle, last);
  swap_rows_in_blocks(a.first_cols(middle).from(0, first), swaps, middle, last, 1);
}

// Overwrites a, of any shape, with L and U, where P A = L U; there is a swap for each diagonal
// entry. A zero pivot is kept, with zeros below it.
//
// The multipliers come from a true division and the products are rounded before they are
// subtracted, so that rows like (1, 2) and (3, 6) cancel exactly and are reported as singular.
template <class Team, class T>
TLE_FN void lu_factor(Team team, Matrix<T> a, Vector<Real<T>> swaps) {
  if constexpr (is_packed<T>) {
    if (a.cols > kMostUnhalved && a.rows >= a.cols && swaps_in_blocks(a))
      return eliminate_by_halves(a, swaps, 0, a.cols);
  }
  eliminate(team, a, swaps, 0, a.cols);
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
  if constexpr (is_packed<T>) {
    if (lu.rows > kMostUnhalved) {
      set_identity(team, x);
      for (int i = 0; i < lu.rows; i += 4) {  // these rows of U^-1 are zero before column i
        const Matrix<T> rows = corner(x.from(i, i), i + 4 < lu.rows ? 4 : lu.rows - i, lu.rows - i);
        substitute_by_halves(lu.from(i, i).transposed(), rows.transposed(), Diagonal::kStored);
      }
      return divide_by_lower_factor(team, lu, swaps, x);
    }
  }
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
