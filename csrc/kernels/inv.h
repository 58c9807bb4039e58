// The inverse.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Inv {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n), info"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kInverse;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> swaps{memory, p.n};

  constexpr Inv(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    // A small matrix is scaled up, so that U^-1 cannot overflow where the inverse does not. A large
    // one is left alone: its small entries could underflow.
    const R largest = largest_entry(team, a), factor = max(Scale<R>(largest).down, R(1));
    assign(team, a, [&](int i, int j) { return a(i, j) * factor; });
    lu_factor(team, a, swaps);
    lu_invert(team, a, swaps, x);
    assign(team, x, [&](int i, int j) { return x(i, j) * factor; });
    return info_of(is_finite(largest), first_zero_pivot(a));
  }
};

}  // namespace tle
