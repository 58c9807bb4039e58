// A B: the product that the derivative formulas are built from.
#pragma once

#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Matmul {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), (n,k) -> (m,k)", "", Split::kColumns};
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.n}, b{memory, p.n, p.k}, c{memory, p.m, p.k};

  constexpr Matmul(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, b, c}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    multiply(team, a, b, c);
    return R(0);
  }
};

}  // namespace tle
