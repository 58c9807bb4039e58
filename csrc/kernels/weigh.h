// g A, which is zero where the number g is, even if A is not finite: the last step of the vjp of
// det and of slogdet.
#pragma once

#include "core/kernel.h"
#include "core/team.h"

namespace tle {

template <class T>
struct Weigh {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), () -> (n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};
  Vector<T> g{memory, 1};

  constexpr Weigh(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, g, a}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    assign(team, a, [&](int i, int j) { return select(is_zero(g[0]), g[0], g[0] * a(i, j)); });
    return R(0);
  }
};

}  // namespace tle
