// The adjugate, at any rank.
#pragma once

#include "algorithms/determinant.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Adjugate {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n)"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kAdjugate;
  Workspace<R>& memory;
  Problem p;
  ScaledLu<T> lu{memory, p.n};
  Matrix<T> x{memory, p.n, p.n};

  constexpr Adjugate(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu.a, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = lu.factor(team);
    lu.adjugate(team, x);
    return info_of(finite, R(0));
  }
};

}  // namespace tle
