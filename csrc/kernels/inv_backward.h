// The vjp of the inverse X: -X^H G X^H.
#pragma once

#include "algorithms/product.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct InvBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n) -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> x{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};

  constexpr InvBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {x, g, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    assign(team, x, [&](int i, int j) { return conj(x(i, j)); });
    assign(team, g, [&](int i, int j) { return -g(i, j); });
    multiply(team, x.transposed(), g, work);
    multiply(team, work, x.transposed(), g);
    clear_where(team, unused, g);
    return R(0);
  }
};

}  // namespace tle
