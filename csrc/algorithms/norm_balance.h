// The least diagonal similarity that makes a badly scaled matrix small.
//
// balance.h serves eigenvalues, and scales all that it can. A function of the matrix, or the
// solution of an equation, has to be scaled back, and its rounding with it. That is harmless only
// where the true result is scaled likewise, which entries far below a coordinate's own scale do not
// bring about. So here its row and column count as at least that large.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

namespace tle {

// The root of the largest |a(i, j) a(j, i)|: a size of coordinate i that no diagonal similarity
// changes.
template <class T>
TLE_FN Real<T> invariant_size(Matrix<T> a, int i) {
  Real<T> largest = 0;
  TLE_UNROLL for (int j = 0; j < a.rows; ++j) largest = max(largest, peak(a(i, j)) * peak(a(j, i)));
  return sqrt(largest);
}

// a <- D^-1 a D for powers of two d (Parlett and Reinsch, "Balancing a
// matrix...", 1969, with `floors` in the place of the diagonal). It is serial.
template <class T>
TLE_FN void balance_above(Matrix<T> a, Vector<Real<T>> floors, Vector<Real<T>> d, bool is_single) {
  using R = Real<T>;
  const int n = a.rows;
  // A right-hand side is scaled from both sides, and must keep half of the range for itself.
  const double widest = is_single ? 0x1p32 : 0x1p256;
  for (int sweep = 0; sweep < 16 + 4 * n; ++sweep) {
    bool changed = false;
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      R row = floors[i], col = row;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        if (j != i) row = row + abs1(a(i, j)), col = col + abs1(a(j, i));
      }
      auto uneven = max(row, col) > R(2.34) * min(row, col) && min(row, col) > R(0);
      if (!any(uneven)) continue;
      const Scale<R> f(sqrt(R(2) * row) / sqrt(col));
      const R scaled = d[i] * f.up;
      uneven = uneven && scaled > R(1 / widest) && scaled < R(widest);
      const R up = select(uneven, f.up, R(1)), down = select(uneven, f.down, R(1));
      d[i] = d[i] * up;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        if (j != i) a(i, j) = a(i, j) * down, a(j, i) = a(j, i) * up;
      }
      changed = changed || any(uneven);
    }
    if (!changed) break;
  }
}

}  // namespace tle
