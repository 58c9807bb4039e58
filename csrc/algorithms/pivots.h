// Row exchanges that a caller gives as LAPACK's pivots: step k exchanges rows k and pivots[k] - 1.
#pragma once

#include "algorithms/order.h"

namespace tle {

// Counts the pivots from 0, and returns the lanes where all of them name one of the rows. The
// others become steps that exchange nothing.
template <class Team, class R>
TLE_FN Mask<R> read_pivots(Team team, Vector<R> pivots, int rows) {
  Mask<R> valid = R(0) == R(0);
  TLE_UNROLL for (int k = 0; k < pivots.size; ++k) {
    valid = valid && pivots[k] >= R(1) && pivots[k] <= R(rows);
  }
  team.sync();
  assign(team, pivots.as_column(),
         [&](int k, int) { return select(valid, pivots[k] - R(1), R(k)); });
  return valid;
}

// Makes the exchanges on b, first to last, or undoes them.
template <class Team, class T>
TLE_FN void exchange_rows(Team team, Matrix<T> b, Vector<Real<T>> swaps, bool undo) {
  using R = Real<T>;
  const auto step = [&](int k) {
    swap_rows(team, b, k, max(swaps[k], R(k)));
    // No factorization exchanges a row with an earlier one, but LAPACK's solvers take that too.
    if (any(swaps[k] < R(k))) {
      swap_rows(team, b.upside_down(), b.rows - 1 - k, R(b.rows - 1) - min(swaps[k], R(k)));
    }
  };
  if (undo) {
    TLE_UNROLL for (int k = swaps.size - 1; k >= 0; --k) step(k);
  } else {
    TLE_UNROLL for (int k = 0; k < swaps.size; ++k) step(k);
  }
  team.sync();
}

}  // namespace tle
