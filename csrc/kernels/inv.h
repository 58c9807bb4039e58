// The inverse, as U^-1 L^-1 P. Solving for its rows keeps I - X A small, as LAPACK's getri does.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Inv {
  using R = Real<T>;
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> swaps{memory, p.n};

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.output(x);
    layout.returns_info = true;
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    invert_upper(team);
    divide_by_lower_factor(team, a, swaps, x);
    return info_of(finite, first_zero_pivot(a));
  }

  // x <- U^-1, each row from x U = I.
  template <class Team>
  TLE_FN void invert_upper(Team team) const {
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      const Divisor<T> pivot(a(j, j));
      TLE_UNROLL for (int i : team.share(0, p.n)) {
        T sum = i == j ? one<T>() : zero<T>();
        TLE_UNROLL for (int k = i; k < j; ++k) sum = minus_product(sum, x(i, k), a(k, j));
        x(i, j) = i <= j ? sum / pivot : sum;
      }
    }
    team.sync();
  }
};

}  // namespace tle
