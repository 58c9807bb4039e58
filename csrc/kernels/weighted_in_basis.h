// V (W * (V^H G V)) V^H from V, a symmetric W and G, whose Hermitian part counts: the derivative
// of apply_spectral.
#pragma once

#include "algorithms/weighting.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct WeightedInBasis {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n,n), (n,n) -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Matrix<R> weights{memory, p.n, p.n};

  constexpr WeightedInBasis(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, weights, g, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    weigh_in_basis(team, v, g, work, [&](int i, int j) { return weights(i, j); });
    return R(0);
  }
};

}  // namespace tle
