// X with T X = B for a triangular T, or with T T^H X = B for a lower one.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SolveTriangular {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,k) -> (n,k)", "upper unit cholesky",
                                       Split::kColumns};
  static constexpr Family family = Family::kDirect;
  static constexpr int kUpper = signature.flag("upper"), kUnit = signature.flag("unit"),
                       kCholesky = signature.flag("cholesky");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, b{memory, p.n, p.k};

  constexpr SolveTriangular(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, b, b}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    if (p.has(kUpper)) return forward(team, a.reversed(), b.upside_down());
    const R info = forward(team, a, b);
    if (p.has(kCholesky)) {
      if constexpr (is_complex<T>) assign(team, a, [&](int i, int j) { return conj(a(i, j)); });
      solve_upper(team, a.transposed(), b, Diagonal::kStored);
    }
    return info;
  }

  template <class Team>
  TLE_FN R forward(Team team, Matrix<T> l, Matrix<T> x) const {
    if (p.has(kUnit)) {
      TLE_UNROLL for (int i : team.share(0, p.n)) l(i, i) = one<T>();
      team.sync();
    }
    const R info = info_of(is_finite(largest_entry(team, l, Part::kLower)), first_zero_pivot(l));
    solve_lower(team, l, x, Diagonal::kStored);
    return info;
  }
};

}  // namespace tle
