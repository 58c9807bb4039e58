// P A = L U, as LAPACK stores it: both factors in one matrix, and the swaps counted from 1.
//
// With `lenient`, a singular matrix keeps its factors, and its code is the extra output.
#pragma once

#include "algorithms/lu.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LuFactor {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n) -> (m,n), int(min(m,n)), int() ?lenient, info",
                                       "lenient"};
  static constexpr int kLenient = signature.flag("lenient");
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kLuFactor;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.n};
  Vector<R> swaps{memory, p.shorter()}, code{memory, 1};

  constexpr LuFactor(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, a, swaps, code}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    assign(team, swaps.as_column(), [&](int k, int) { return swaps[k] + R(1); });
    const R info = info_of(finite, first_zero_pivot(a));
    assign(team, code.as_column(), [&](int, int) { return info; });
    return p.has(kLenient) ? info_of(finite, R(0)) : info;
  }
};

}  // namespace tle
