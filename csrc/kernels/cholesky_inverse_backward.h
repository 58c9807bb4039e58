// The vjp of X = (L L^H)^-1 in one pass: gL is the lower triangle of -X (gX + gX^H) L^-H, or with
// `whole` all of it. The inputs are L, X and gX.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/substitution.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct CholeskyInverseBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n), (n,n) -> (n,n)", "whole"};
  static constexpr int kWhole = signature.flag("whole");
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> l{memory, p.n, p.n}, x{memory, p.n, p.n}, g{memory, p.n, p.n};

  constexpr CholeskyInverseBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {l, x, g, l}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) g(i, j) = g(i, j) + conj(g(j, i));
    }
    team.sync();
    mirror_lower(team, g);
    solve_lower(team, l, g, Diagonal::kStored);
    multiply(team, x, Adjoint<T>(g), l);
    assign(team, l, [&](int i, int j) {
      return j <= i || p.has(kWhole) ? select(unused, zero<T>(), -l(i, j)) : zero<T>();
    });
    return R(0);
  }
};

}  // namespace tle
