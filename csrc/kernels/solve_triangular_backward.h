// The vjp of solve_triangular.h, whose options it takes. The first input is T^H or, with
// `cholesky`, L; `upper` describes that input.
#pragma once

#include "algorithms/product.h"
#include "algorithms/triangular.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SolveTriangularBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,k), (n,k) -> (n,n), (n,k)",
                                       "upper unit cholesky"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kUpper = signature.flag("upper"), kUnit = signature.flag("unit"),
                       kCholesky = signature.flag("cholesky");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n}, g{memory, p.n, p.k}, x{memory, p.n, p.k};
  Matrix<T> outer{memory, p.n, p.n}, result{memory, p.n, p.n};

  constexpr SolveTriangularBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, g, x, result, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    const bool unit = p.has(kUnit), cholesky = p.has(kCholesky);
    const R info = solve_triangular(team, a, g, p.has(kUpper), unit, cholesky);
    multiply(team, g, Adjoint<T>(x), outer);
    const bool lower = cholesky || p.has(kUpper);
    assign(team, result, [&](int i, int j) {
      if (i == j ? unit : (i > j) != lower) return zero<T>();
      if (!cholesky) return -outer(i, j);
      T sum = zero<T>();
      TLE_UNROLL for (int k = j; k < p.n; ++k) sum =
          minus_product(sum, outer(i, k) + conj(outer(k, i)), conj(a(k, j)));
      return sum;
    });
    clear_where(team, unused, result);
    clear_where(team, unused, g);
    return select(unused, R(0), info);
  }
};

}  // namespace tle
