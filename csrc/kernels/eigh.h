// The eigenvalues, ascending, and eigenvectors of a Hermitian matrix, from its lower triangle.
#pragma once

#include "algorithms/hermitian_jacobi.h"
#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/tridiagonal.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Eigh {
  using R = Real<T>;
  static constexpr Family family = Family::kSpectral;
  static constexpr int kOnlyValues = 1;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, v{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, swaps{memory, p.n};
  Tridiagonal<T> tridiagonal{memory, p.n};

  constexpr Eigh(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.output(values, 1);
    if (!p.has(kOnlyValues)) layout.output(v);
    layout.returns_info = true;
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const bool vectors = !p.has(kOnlyValues);
    mirror_lower(team, a);
    const Normalized<R> input = normalize(team, a);
    const Mask<R> open = is_solo<Team> && p.n <= kJacobiEighMax
                             ? hermitian_jacobi(a, values, v, vectors)
                             : tridiagonal.solve(team, a, values, v, vectors);

    plan_sort(team, swaps, [&](int i, int j) { return values[i] < values[j]; });
    permute_rows(team, values.as_column(), swaps);
    assign(team, values.as_column(), [&](int i, int) { return values[i] * input.scale.up; });
    if (vectors) {
      permute_rows(team, v.transposed(), swaps);
      TLE_UNROLL for (int j : team.share(0, p.n)) orient(v.col(j));
      team.sync();
    }
    return info_of(input.finite, select(open, R(1), R(0)));
  }
};

}  // namespace tle
