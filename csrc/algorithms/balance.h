// Permutation and scaling ahead of the QR iteration (Parlett and Reinsch, "Balancing a matrix for
// calculation of eigenvalues and eigenvectors", 1969). Both are serial: a team's leader runs them.
#pragma once

#include "algorithms/order.h"

namespace tle {

// Moves each row that is zero off the diagonal to the bottom, by a similarity, so that a triangular
// matrix in any order keeps its exact eigenvalues. `swaps` applies to the rows in reverse order.
template <class T>
TLE_FN void isolate_eigenvalues(Matrix<T> matrix, Vector<Real<T>> swaps) {
  using R = Real<T>;
  const Matrix<T> a = matrix.reversed();
  const int n = a.rows;
  TLE_UNROLL for (int k = 0; k < n; ++k) swaps[k] = R(k);
  Mask<R> searching = R(0) == R(0);
  TLE_UNROLL for (int k = 0; k + 1 < n; ++k) {
    R partner = n;
    TLE_UNROLL for (int i = n - 1; i >= k; --i) {
      R largest = 0;
      TLE_UNROLL for (int j = k; j < n; ++j) {
        if (j != i) largest = max(largest, peak(a(i, j)));
      }
      partner = select(largest == R(0), R(i), partner);
    }
    searching = searching && partner < R(n);
    if (!any(searching)) return;
    swaps[k] = select(searching, partner, R(k));
    swap_rows(Solo(), a, k, swaps[k]);
    swap_rows(Solo(), a.transposed(), k, swaps[k]);
  }
}

// Finds powers of two d such that D^-1 A D has rows and columns of similar norms, using `work` for
// that matrix. The norms include the diagonal, which stops needless scaling (James, Langou and
// Lowery, "On matrix balancing and eigenvector computation", 2014). Scaling can only harm the
// eigenvectors, so d is 1 unless it makes the matrix at least 4 times smaller.
template <class T>
TLE_FN void find_balance(Matrix<T> a, Matrix<T> work, Vector<Real<T>> d) {
  using R = Real<T>;
  const int n = a.rows;
  const R smallest = Limits<R>::root_min, largest = 1 / Limits<R>::root_min;  // d / d stays finite
  assign(Solo(), work, [&](int i, int j) { return a(i, j); });
  TLE_UNROLL for (int i = 0; i < n; ++i) d[i] = R(1);

  R before = 0, after = 0;
  for (int sweep = 0; sweep < 16 + 4 * n; ++sweep) {
    bool changed = false;
    after = 0;
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      R row = 0, col = 0;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        row = row + abs1(work(i, j));
        col = col + abs1(work(j, i));
        if (sweep == 0) before = before + abs1(a(i, j));
      }
      after = after + row;
      auto uneven = max(row, col) > R(4) * min(row, col) && min(row, col) > R(0);
      if (!any(uneven)) continue;
      const Scale<R> f(sqrt(R(2) * row) / sqrt(col));
      uneven = uneven && d[i] * f.up > smallest && d[i] * f.up < largest;
      const R up = select(uneven, f.up, R(1)), down = select(uneven, f.down, R(1));
      d[i] = d[i] * up;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        if (j != i) work(i, j) = work(i, j) * down, work(j, i) = work(j, i) * up;
      }
      changed = changed || any(uneven);
    }
    if (!changed) break;
  }
  TLE_UNROLL for (int i = 0; i < n; ++i) d[i] = select(R(4) * after < before, d[i], R(1));
}

}  // namespace tle
