// The principal square root of a Schur factor.
#pragma once

#include "algorithms/schur_factor.h"
#include "algorithms/triangular_root.h"

namespace tle {

template <class T>
struct SchurSqrt {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n), info"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> t{memory, p.n, p.n};

  constexpr SchurSqrt(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {t, t}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = schur_info(team, t), largest = largest_entry(team, t);
    const R rounding = R(8 * p.n * Limits<R>::ulp);
    zero_negligible_negatives(team, rounding);
    const Mask<R> negative = meets_branch_cut(t, false);
    team.sync();
    const R residual = triangular_root<true>(team, t, !negative);
    assign(team, t, [&](int i, int j) { return i > j ? zero<T>() : t(i, j); });
    const Mask<R> defective = residual > R(4) * rounding * largest;
    return first_code(info, select(negative || defective, R(kInfoOutsideDomain), R(0)));
  }

  // An eigenvalue left of the origin by a share `rounding` of the largest at most is taken as zero.
  template <class Team>
  TLE_FN void zero_negligible_negatives(Team team, R rounding) const {
    R radius = 0;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) radius = max(radius, peak(t(i, i)));
    team.sync();
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      const auto negligible = real(t(i, i)) < R(0) && peak(t(i, i)) <= rounding * radius;
      t(i, i) = select(negligible, zero<T>(), t(i, i));
    }
    team.sync();
  }
};

}  // namespace tle
