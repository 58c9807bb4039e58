// The vjp of lu_factor.h in one pass: the steps of the elimination, transposed, from the last to
// the first. The inputs are the factors, the pivots and the factors' cotangent.
#pragma once

#include "algorithms/pivots.h"
#include "algorithms/prepare.h"
#include "algorithms/unused.h"
#include "core/kernel.h"
#include "core/vector.h"

namespace tle {

template <class T>
struct LuFactorBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), int(min(m,n)), (m,n) -> (m,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> lu{memory, p.m, p.n}, g{memory, p.m, p.n};
  Vector<R> swaps{memory, p.shorter()};

  constexpr LuFactorBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu, swaps, g, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    const auto finite = is_finite(largest_entry(team, lu));
    TLE_UNROLL for (int k = swaps.size - 1; k >= 0; --k) {
      const Vector<T> multipliers = g.col(k).from(k + 1);
      subtract_product(team, g.from(k + 1, k + 1), lu.row(k).from(k + 1), multipliers);
      const Divisor<T> pivot(conj(lu(k, k)));
      assign(team, multipliers.as_column(), [&](int i, int) { return multipliers[i] / pivot; });
      subtract_product(team, g.from(k + 1, k).transposed(), lu.col(k).from(k + 1),
                       g.row(k).from(k));
    }
    read_pivots(team, swaps, p.m);
    exchange_rows(team, g, swaps, true);
    clear_where(team, unused, g);
    return info_of(finite || unused, R(0));
  }
};

}  // namespace tle
