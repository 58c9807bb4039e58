// V diag(d) V^H for a real d, exactly Hermitian: a function of a matrix, from its eigenvectors.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Congruence {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n) -> (n,n)"};
  static constexpr Family family = Family::kSpectral;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, scaled{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> d{memory, p.n};

  constexpr Congruence(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, d, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    assign(team, scaled, [&](int i, int j) { return v(i, j) * d[j]; });
    multiply(team, scaled, Adjoint<T>(v), x);
    mirror_lower(team, x);
    return R(0);
  }
};

}  // namespace tle
