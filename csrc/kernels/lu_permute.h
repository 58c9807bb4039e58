// P^T B for the P of A = P L U, given by the pivots of lu_factor.h; with `undo`, P B.
#pragma once

#include "algorithms/pivots.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuPermute {
  using R = Real<T>;
  static constexpr Signature signature{"(m,k), int(n) -> (m,k)", "undo", Split::kColumns};
  static constexpr int kUndo = signature.flag("undo");
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> b{memory, p.m, p.k};
  Vector<R> swaps{memory, p.n};

  constexpr LuPermute(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {b, swaps, b}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    if (p.n > p.m) return R(1);
    const Mask<R> valid = read_pivots(team, swaps, p.m);
    exchange_rows(team, b, swaps, p.has(kUndo));
    return select(valid, R(0), R(1));
  }
};

}  // namespace tle
