// The eigendecomposition of a Hermitian matrix, by the method that suits its size.
#pragma once

#include "algorithms/hermitian_jacobi.h"
#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/tridiagonal.h"
#include "core/kernel.h"

namespace tle {

// a = v diag(values) v^H, with the values ascending and each vector's pivot real and positive.
template <class T>
struct HermitianEigen {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Matrix<T> a{memory, n, n}, v{memory, n, n};
  Vector<R> values{memory, n}, swaps{memory, n};
  Tridiagonal<T> tridiagonal{memory, n};

  constexpr HermitianEigen(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // Reads the lower triangle of a, at any scale, and overwrites a. Returns `info`.
  template <class Team>
  TLE_FN R solve(Team team, bool vectors) const {
    mirror_lower(team, a);
    const Normalized<R> input = normalize(team, a);
    const Mask<R> open = is_solo<Team> && n <= kJacobiEighMax
                             ? hermitian_jacobi(a, values, v, vectors)
                             : tridiagonal.solve(team, a, values, v, vectors);

    plan_sort(team, swaps, [&](int i, int j) { return values[i] < values[j]; });
    permute_rows(team, values.as_column(), swaps);
    assign(team, values.as_column(), [&](int i, int) { return values[i] * input.scale.up; });
    if (vectors) {
      permute_rows(team, v.transposed(), swaps);
      TLE_UNROLL for (int j : team.share(0, n)) orient(v.col(j));
      team.sync();
    }
    return info_of(input.finite, select(open, R(1), R(0)));
  }
};

}  // namespace tle
