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
  Vector<R> noise{memory, p.n};

  constexpr SchurSqrt(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {t, t}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = schur_info(team, t), largest = largest_entry(team, t);
    const R rounding = R(8 * p.n * Limits<R>::ulp);
    const R magnified = zero_negligible_negatives(team, rounding, rounding * largest);
    const Mask<R> negative = meets_branch_cut(t, false);
    team.sync();
    const R residual = triangular_root(team, t, !negative, noise, rounding * largest);
    assign(team, t, [&](int i, int j) { return i > j ? zero<T>() : t(i, j); });
    const Mask<R> defective = residual > R(4) * max(rounding * largest, magnified);
    return first_code(info, select(negative || defective, R(kInfoOutsideDomain), R(0)));
  }

  // An eigenvalue left of the origin is taken as zero if that is within its noise: a share
  // `rounding` of the largest, or what a change of `error` in the entry opposite t(i, j) does to
  // it, which is error t(i, j) / t(j, j) if that is well below t(j, j). A product of two singular
  // covariances needs the second. Returns the most noise of any zero, and leaves triangular_root's
  // floors in `noise`.
  template <class Team>
  TLE_FN R zero_negligible_negatives(Team team, R rounding, R error) const {
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      noise[i] = 0;
      if (!any(real(t(i, i)) <= R(0))) continue;
      TLE_UNROLL for (int j = 0; j < p.n; ++j) {
        const R other = peak(t(j, j)), coupling = peak(i < j ? t(i, j) : t(j, i));
        const R moved = min(error * (coupling / nonzero(other)), other * R(0.25));
        noise[i] = max(noise[i], max(rounding * other, moved));
      }
    }
    team.sync();
    R most = 0;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      const auto negligible = real(t(i, i)) < R(0) && peak(t(i, i)) <= noise[i];
      most = select(negligible || is_zero(t(i, i)), max(most, noise[i]), most);
      noise[i] = sqrt(select(negligible, peak(t(i, i)), R(0)));
      t(i, i) = select(negligible, zero<T>(), t(i, i));
    }
    most = team.largest(most);
    team.sync();
    return most;
  }
};

}  // namespace tle
