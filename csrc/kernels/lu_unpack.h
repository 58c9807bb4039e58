// P, L and U of A = P L U, from the outputs of lu_factor.h.
#pragma once

#include "algorithms/pivots.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuUnpack {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), int(min(m,n)) -> (m,m), (m,min(m,n)), (min(m,n),n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> lu{memory, p.m, p.n}, permutation{memory, p.m, p.m};
  Matrix<T> lower{memory, p.m, p.shorter()}, upper{memory, p.shorter(), p.n};
  Vector<R> swaps{memory, p.shorter()};

  constexpr LuUnpack(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu, swaps, permutation, lower, upper}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto identity = [](int i, int j) { return i == j ? one<T>() : zero<T>(); };
    assign(team, lower, [&](int i, int j) { return i > j ? lu(i, j) : identity(i, j); });
    assign(team, upper, [&](int i, int j) { return i <= j ? lu(i, j) : zero<T>(); });
    assign(team, permutation, identity);
    read_pivots(team, swaps, p.m);
    exchange_rows(team, permutation, swaps, true);
    return R(0);
  }
};

}  // namespace tle
