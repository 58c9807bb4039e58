// The vjp of torch_linalg_ext/_ops/cholesky.py in one pass.
#pragma once

#include "algorithms/triangular.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct CholeskyBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n) -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> l{memory, p.n, p.n}, g{memory, p.n, p.n};

  constexpr CholeskyBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {l, g, g.transposed()}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    conjugate(team, l);
    // The lower triangle of L^H G / 2. Going down a column, each entry needs only those below it.
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      TLE_UNROLL for (int i = j; i < p.n; ++i) {
        T sum = l(i, i) * g(i, j);
        TLE_UNROLL for (int k = i + 1; k < p.n; ++k) sum = plus_product(sum, l(k, i), g(k, j));
        g(i, j) = sum * R(0.5);
      }
    }
    team.sync();
    mirror_lower(team, g);
    solve_upper(team, l.transposed(), g, Diagonal::kStored);
    conjugate(team, g);
    solve_upper(team, l.transposed(), g.transposed(), Diagonal::kStored);
    mirror_lower(team, g);
    clear_where(team, unused, g);
    return R(0);
  }
};

}  // namespace tle
