// The vjp of torch_linalg_ext/_ops/pinv.py in one pass. For a tall A, with P = G X^H, it is
// (G^H - A P^H) X X^H + X^H (P^H - P^H X A - P). A wide one is the transposed problem.
#pragma once

#include "algorithms/product.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct PinvBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), (n,m), (n,m) -> (m,n)", "hermitian"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kHermitian = signature.flag("hermitian");
  Workspace<R>& memory;
  Problem p;
  int m = p.longer(), n = p.shorter();
  Matrix<T> a{memory, m, n}, x{memory, n, m}, g{memory, n, m}, result{memory, m, n};
  Matrix<T> pp{memory, n, n}, square{memory, n, n}, inner{memory, n, n};

  constexpr PinvBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    if (p.m < p.n) return {a.transposed(), x.transposed(), g.transposed(), result.transposed()};
    return {a, x, g, result};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto unused = is_unused(team, g);
    const bool hermitian = p.has(kHermitian) && m == n;
    if (hermitian) mirror_lower(team, a);
    clear_noise(team);
    multiply(team, g, Adjoint<T>(x), pp);
    multiply(team, x, a, square);
    multiply(team, Adjoint<T>(pp), square, inner);
    assign(team, inner, [&](int i, int j) { return conj(pp(j, i)) - inner(i, j) - pp(i, j); });
    multiply(team, a, Adjoint<T>(pp), result);
    assign(team, a, [&](int i, int j) { return conj(g(j, i)) - result(i, j); });
    multiply(team, x, Adjoint<T>(x), square);
    multiply(team, a, square, result);
    multiply(team, Adjoint<T>(x), inner, a);
    assign(team, a, [&](int i, int j) { return a(i, j) + result(i, j); });
    assign(team, result, [&](int i, int j) {
      return hermitian ? a(i, j) * R(0.5) + conj(a(j, i)) * R(0.5) : a(i, j);
    });
    clear_where(team, unused, result);
    return R(0);
  }

  // `without_noise` of torch_linalg_ext/_formulas/refinement.py, for the matrices that have such
  // small entries. A zero is no noise.
  template <class Team>
  TLE_FN void clear_noise(Team team) const {
    const R noise = largest_entry(team, x) * R(16 * Limits<R>::ulp);
    const auto is_small = [&](int i, int j) {
      return peak(x(i, j)) < noise && peak(x(i, j)) > R(0);
    };
    R found = 0;
    TLE_UNROLL for (int i : team.share(0, n)) {
      TLE_UNROLL for (int j = 0; j < m; ++j) found = select(is_small(i, j), R(1), found);
    }
    found = team.largest(found);
    team.sync();
    if (!any(found > R(0))) return;
    const Matrix<T> step = result.transposed();
    multiply(team, x, a, square);
    assign(team, square,
           [&](int i, int j) { return (i == j ? one<T>() : zero<T>()) - square(i, j); });
    multiply(team, square, x, step);
    assign(team, x, [&](int i, int j) {
      const auto stays_small = peak(x(i, j)) + peak(step(i, j)) < noise;
      return select(is_small(i, j) && stays_small, x(i, j) + step(i, j), x(i, j));
    });
  }
};

}  // namespace tle
