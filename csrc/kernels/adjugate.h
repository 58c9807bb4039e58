// The adjugate, as det(P) adj(U) L^-1 P. It divides by no pivot, so it holds at any rank.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Adjugate {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n)"};
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> swaps{memory, p.n};

  constexpr Adjugate(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    // U grows by a column at a time: adj [[U, u], [0, d]] = [[d adj U, -(adj U) u], [0, det U]].
    T determinant = T(permutation_sign(swaps));
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      TLE_UNROLL for (int i : team.share(0, p.n)) {
        T sum = i == j ? determinant : zero<T>();
        TLE_UNROLL for (int k = i; k < j; ++k) {
          sum = minus_product(sum, x(i, k), a(k, j));
          x(i, k) = x(i, k) * a(j, j);
        }
        x(i, j) = sum;
      }
      determinant = determinant * a(j, j);
    }
    team.sync();
    divide_by_lower_factor(team, a, swaps, x);
    return info_of(finite, R(0));
  }
};

}  // namespace tle
