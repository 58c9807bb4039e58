// A B: the product that the derivative formulas are built from.
#pragma once

#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Matmul {
  using R = Real<T>;
  static constexpr Family family = Family::kColumns;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.n}, b{memory, p.n, p.k}, c{memory, p.m, p.k};

  constexpr Matmul(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.input(b);
    layout.output(c);
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    multiply(team, a, b, c);
    return R(0);
  }
};

}  // namespace tle
