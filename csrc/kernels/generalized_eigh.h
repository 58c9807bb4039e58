// A v = lambda B v for Hermitian A and positive definite B, from their lower triangles: with
// B = L L^H, the eigenproblem of L^-1 A L^-H (Golub and Van Loan, Matrix Computations, 8.7.2).
#pragma once

#include "algorithms/cholesky.h"
#include "algorithms/hermitian_eigen.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct GeneralizedEigh {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n) -> real(n), (n,n), info", "parted"};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kEigh;
  static constexpr int kParted = signature.flag("parted");
  Workspace<R>& memory;
  Problem p;
  HermitianEigen<T> eigen{memory, p.n};
  Matrix<T> b{memory, p.n, p.n};

  constexpr GeneralizedEigh(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {eigen.a, b, eigen.values, eigen.v}; }

  // As in LAPACK, `info` is n + k if B's leading minor of order k is not positive definite.
  template <class Team>
  TLE_FN R run(Team team) const {
    const Matrix<T> a = eigen.a, v = eigen.v;
    mirror_lower(team, a);
    const auto finite = is_finite(largest_entry(team, a));
    const R minor = cholesky_factor(team, b);

    // This leaves the conjugate of the reduced matrix, so the vectors come out conjugated too.
    solve_lower(team, b, a, Diagonal::kStored);
    conjugate(team, a);
    solve_lower(team, b, a.transposed(), Diagonal::kStored);
    const R code = eigen.solve(team, true, Effort::kFull, p.has(kParted));
    solve_upper(team, b.transposed(), v, Diagonal::kStored);
    conjugate(team, v);

    TLE_UNROLL for (int j : team.share(0, p.n)) orient_at_any_scale(v.col(j));
    team.sync();
    return info_of(finite && minor != R(kInfoNonFinite),
                   select(minor == R(0), code, minor + R(p.n)));
  }

  template <class Team>
  static TLE_FN void conjugate(Team team, Matrix<T> x) {
    if constexpr (is_complex<T>) assign(team, x, [&](int i, int j) { return conj(x(i, j)); });
  }

  static TLE_FN void orient_at_any_scale(Vector<T> x) {
    R largest = 0;
    TLE_UNROLL for (int i = 0; i < x.size; ++i) largest = max(largest, peak(x[i]));
    const Scale<R> scale(largest);
    TLE_UNROLL for (int i = 0; i < x.size; ++i) x[i] = x[i] * scale.down;
    orient(x);
    TLE_UNROLL for (int i = 0; i < x.size; ++i) x[i] = x[i] * scale.up;
  }
};

}  // namespace tle
