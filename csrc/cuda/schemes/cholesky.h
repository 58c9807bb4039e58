// algorithms/cholesky.h for a team that has a member for each row. The arithmetic is the same.
#pragma once

#include "algorithms/cholesky.h"
#include "cuda/lockstep.h"

namespace tle {

// The rows shift as in schemes/lu.h. What they hold beyond the diagonal reaches no result.
template <class Warp, int N, class T>
TLE_FN Real<T> cholesky_factor(Lockstep<Warp, N> team, Matrix<T> a) {
  using R = Real<T>;
  const int n = a.rows, i = team.rank;
  if constexpr (is_complex<T>) {
    if (i < n) a(i, i) = T(real(a(i, i)));
  }
  auto row = Line<T, N>::row_of(a.first_cols(i + 1), i);
  R largest = 0, code = 0;
  TLE_UNROLL for (int j = 0; j < N; ++j) largest = max_or_nan(largest, peak(row[j]));

  TLE_ROLLED for (int k = 0; k < n; ++k) {
    const R pivot = team.from(k, real(row[0])), root = sqrt(pivot);
    if (code == 0 && !(pivot > 0)) code = R(k + 1);
    const bool below = k < i && i < n;
    const T entry = (below ? row[0] : one<T>()) / root;  // a zero would take the slow division
    if (i < n) a(i, k) = below ? entry : i == k ? T(root) : zero<T>();
    TLE_UNROLL for (int j = 1; j < N; ++j) {
      if (j % 4 == 1 && k + j >= n) break;
      row[j - 1] = minus_product(row[j], entry, conj(team.from((k + j) % unsigned(N), entry)));
    }
  }
  team.sync();
  return info_of(is_finite(team.largest(largest)), code);
}

}  // namespace tle
