// The vjp of X = (L L^H)^-1 in one pass: gL is the lower triangle of -X (gX + gX^H) L^-H. With
// `whole` it is torch's: all of that, plus the terms of what stands above L's diagonal. The inputs
// are L, X and gX.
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
  Matrix<T> product{memory, p.n, p.n};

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
    Mask<R> is_full = R(0) > R(0);
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      TLE_UNROLL for (int i = 0; i < j; ++i) is_full = is_full || !is_zero(l(i, j));
    }
    const bool has_upper = p.has(kWhole) && any(is_full);
    if (has_upper) multiply(team, x, g, product);
    solve_lower(team, l, g, Diagonal::kStored);
    if (has_upper) {
      assign(team, g, [&](int i, int j) {
        T sum = g(i, j);
        TLE_UNROLL for (int k = 0; k < i; ++k) sum =
            plus_product(sum, conj(l(k, i)), product(k, j));
        return select(is_full, sum, g(i, j));
      });
    }
    multiply(team, x, Adjoint<T>(g), l);
    assign(team, l, [&](int i, int j) {
      return j <= i || p.has(kWhole) ? select(unused, zero<T>(), -l(i, j)) : zero<T>();
    });
    return R(0);
  }
};

}  // namespace tle
