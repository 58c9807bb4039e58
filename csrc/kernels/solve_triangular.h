// X with T X = B for a triangular T, or with T T^H X = B for a lower one.
#pragma once

#include "algorithms/triangular.h"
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
    return solve_triangular(team, a, b, p.has(kUpper), p.has(kUnit), p.has(kCholesky));
  }
};

}  // namespace tle
