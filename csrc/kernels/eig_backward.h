// linalg_eig_backward of torch_linalg_ext/_ops/eig.py in one pass. `info` reports a failed phase
// check.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/phase.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct EigBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n), (n,n), (n) -> (n,n), info", "check_phase"};
  static constexpr Family family = Family::kSchur;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<T> values{memory, p.n}, g_values{memory, p.n};
  Vector<R> swaps{memory, p.n};

  constexpr EigBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, g, g_values, work}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R largest = max_or_nan(largest_entry(team, g), largest_entry(team, g_values.as_column()));
    const auto depends =
        keep_pivots_real(team, v, g, R(0), [&](int j) { return imag(dot(v.col(j), g.col(j))); });
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      const R along = real(dot(v.col(j), g.col(j)));
      TLE_UNROLL for (int i = 0; i < p.n; ++i) g(i, j) = g(i, j) - v(i, j) * along;
    }
    team.sync();

    const R tolerance = tie_tolerance(values);
    multiply(team, Adjoint<T>(v), g, work);
    assign(team, work, [&](int i, int j) {
      return i == j ? g_values[i]
                    : divide_unless_tied(work(i, j), conj(values[j] - values[i]), tolerance);
    });
    multiply(team, work, Adjoint<T>(v), g);

    assign(team, work, [&](int i, int j) { return v(i, j); });
    lu_factor(team, work, swaps);
    const Matrix<T> inverse = v;
    lu_invert(team, work, swaps, inverse);
    multiply(team, Adjoint<T>(inverse), g, work);

    const R factor = select(dependent(team, inverse, tolerance), R(Limits<R>::nan), R(1));
    assign(team, work,
           [&](int i, int j) { return select(largest == R(0), zero<T>(), work(i, j) * factor); });
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }

  // Whether the eigenvectors are numerically dependent, by the rule of `_left_vectors`.
  template <class Team>
  TLE_FN Mask<R> dependent(Team team, Matrix<T> inverse, R tolerance) const {
    R verdict = 0;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      const R condition2 = real(dot(inverse.row(i), inverse.row(i)));
      const auto large = condition2 > R(1 / Limits<R>::ulp);
      verdict = select(condition2 * abs2(tie_ratio<R>(p.n)) < R(1), verdict, R(1));
      if (!any(large)) continue;
      TLE_UNROLL for (int j = 0; j < p.n; ++j) {
        if (j != i)
          verdict = select(large && modulus(values[j] - values[i]) <= tolerance, R(1), verdict);
      }
    }
    return team.largest(verdict) > R(0);
  }
};

}  // namespace tle
