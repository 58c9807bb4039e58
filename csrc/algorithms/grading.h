// Which matrices are graded: those whose rows or columns differ widely in scale.
//
// A reduction to condensed form mixes the small rows with the large ones, and then knows the small
// values only to an ulp of the largest. Jacobi's methods are slower, but know each value about as
// well as if the scales were equal (Demmel and Veselic, "Jacobi's method is more accurate than QR",
// 1992). So they take the graded matrices of every size.
#pragma once

#include "algorithms/prepare.h"

namespace tle {

// The spread of scales that is left to the reductions. It costs them 3 digits, or 6 in double.
template <class R>
inline constexpr Scalar<R> kMildSpread = sizeof(Scalar<R>) == 4 ? 0x1p10 : 0x1p20;

// Variable i of a Hermitian matrix has the scale max(|a_ii|, |a_ij|^2 / the largest entry), which
// for a covariance is its variance. A zero row has none.
template <class Team, class T>
TLE_FN Mask<Real<T>> has_graded_variables(Team team, Matrix<T> a) {
  using R = Real<T>;
  const R largest = largest_entry(team, a), small = largest * R(1 / kMildSpread<R>);
  R found = 0;
  TLE_UNROLL for (int i : team.share(0, a.rows)) {
    const auto suspect = peak(a(i, i)) < small;
    if (!any(suspect)) continue;
    const R row = largest_of(a.row(i));
    found = select(suspect && row > R(0) && row * row < small * largest, R(1), found);
  }
  found = team.largest(found);
  team.sync();
  return found > R(0);
}

// A tall matrix is graded by a small column, or by small rows if the others are too few to span.
template <class Team, class T>
TLE_FN Mask<Real<T>> has_graded_rows_or_columns(Team team, Matrix<T> a) {
  using R = Real<T>;
  const R small = largest_entry(team, a) * R(1 / kMildSpread<R>);
  // A large diagonal entry vouches for its row and its column, which spares most of the reading.
  Mask<R> graded = R(0) > R(0), small_row = graded;
  R large_rows = a.cols;
  TLE_UNROLL for (int k = 0; k < a.cols; ++k) {
    if (!any(peak(a(k, k)) < small)) continue;
    const R column = largest_of(a.col(k)), row = largest_of(a.row(k));
    graded = graded || (column < small && column > R(0));
    small_row = small_row || (row < small && row > R(0));
    large_rows = select(row < small, large_rows - 1, large_rows);
  }
  for (int i = a.cols; i < a.rows && any(large_rows < R(a.cols)); ++i) {
    const R row = largest_of(a.row(i));
    small_row = small_row || (row < small && row > R(0));
    large_rows = select(row < small, large_rows, large_rows + 1);
  }
  team.sync();
  return graded || (small_row && large_rows < R(a.cols));
}

}  // namespace tle
