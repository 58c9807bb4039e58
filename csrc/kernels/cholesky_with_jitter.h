// L with L L^H = A + jitter I, from A's lower triangle. The jitter is the first that works of zero
// and first * growth^k times the mean of A's diagonal, for k below `rungs`. The ladder reaches down
// to `first` times the least positive entry of that diagonal.
#pragma once

#include "algorithms/cholesky.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct CholeskyWithJitter {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(), real(), real() -> (n,n), real(), info"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kCholesky;
  static constexpr int kMostRungs = 100;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, l{memory, p.n, p.n};
  Vector<R> first{memory, 1}, growth{memory, 1}, rungs{memory, 1}, jitter{memory, 1};

  constexpr CholeskyWithJitter(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, first, growth, rungs, l, jitter}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    R mean = 0, added = 0, rung = first[0], info;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) mean = mean + real(a(i, i)) * (R(1) / R(p.n));
    R left = rungs[0];
    // A lane that has succeeded repeats its factorization, to the bit, while others climb.
    for (int climbed = 0;; ++climbed) {
      assign(team, l, [&](int i, int j) { return i == j ? a(i, j) + added : a(i, j); });
      info = cholesky_factor(team, l);
      const auto again = info != R(0) && info != R(kInfoNonFinite) && mean > R(0) && left > R(0);
      if (!any(again) || climbed == 2 * kMostRungs) break;
      if (climbed == 0) left = left + descend(mean, rung);
      left = left - R(1);
      added = select(again, rung * mean, added);
      rung = rung * growth[0];
    }
    if (team.leader()) jitter[0] = added;
    team.sync();
    return info;
  }

  // Lowers the first rung, and returns by how many.
  TLE_FN R descend(R mean, R& rung) const {
    R least = mean, count = 0;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      least = select(real(a(i, i)) > R(0), min(least, real(a(i, i))), least);
    }
    for (int k = 0; k < kMostRungs; ++k) {
      least = least * growth[0];
      const R lower = rung / growth[0];
      const auto fits = least > R(0) && least <= mean && lower >= R(Limits<R>::min);
      if (!any(fits)) break;
      rung = select(fits, lower, rung), count = select(fits, count + R(1), count);
    }
    return count;
  }
};

}  // namespace tle
