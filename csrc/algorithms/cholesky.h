// The Cholesky factorization (Golub and Van Loan, Matrix Computations, section 4.2.5).
#pragma once

#include "algorithms/prepare.h"
#include "core/kernel.h"
#include "core/vector.h"

namespace tle {

// Overwrites a with L, where A = L L^H, reading its lower triangle. Returns `info`.
template <class Team, class T>
TLE_FN Real<T> cholesky_factor(Team team, Matrix<T> a) {
  using R = Real<T>;
  const int n = a.rows;
  TLE_UNROLL for (int i : team.share(0, n)) {
    a(i, i) = T(real(a(i, i)));
    TLE_UNROLL for (int j = i + 1; j < n; ++j) a(i, j) = zero<T>();
  }
  team.sync();
  const auto finite = is_finite(largest_entry(team, a, Part::kLower));

  R code = 0;
  TLE_UNROLL for (int j = 0; j < n; ++j) {
    subtract_product(team, a.from(j, 0).first_cols(j), a.row(j), a.col(j).from(j));
    const R pivot = real(a(j, j)), root = sqrt(pivot);
    code = select(code == R(0) && !(pivot > R(0)), R(j + 1), code);
    team.sync();
    if (team.leader()) a(j, j) = T(root);
    TLE_UNROLL for (int i : team.share(j + 1, n)) a(i, j) = a(i, j) / root;
    team.sync();
  }
  return info_of(finite, code);
}

}  // namespace tle
