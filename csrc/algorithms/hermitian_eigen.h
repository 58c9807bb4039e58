// The eigendecomposition of a Hermitian matrix, by the method that suits its size and its scales.
#pragma once

#include "algorithms/grading.h"
#include "algorithms/hermitian_jacobi.h"
#include "algorithms/order.h"
#include "algorithms/parting.h"
#include "algorithms/registers.h"
#include "algorithms/tridiagonal.h"
#include "core/kernel.h"

namespace tle {

// Makes the graded lanes of a diagonal, so that a reduction finds nothing to do in them.
template <class Team, class T>
TLE_RARE Mask<Real<T>> diagonalize_graded(Team team, Matrix<T> a, Vector<Real<T>> d, Matrix<T> v,
                                          bool vectors, Mask<Real<T>> graded, int sweeps) {
  const auto open = hermitian_jacobi<true>(team, a, d, v, vectors, graded, sweeps);
  assign(team, a,
         [&](int i, int j) { return i == j ? T(d[i]) : select(graded, zero<T>(), a(i, j)); });
  return open;
}

// a = v diag(values) v^H, with the values ascending and each vector's pivot real and positive.
template <class T>
struct HermitianEigen {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Matrix<T> a{memory, n, n}, v{memory, n, n};
  Vector<R> values{memory, n}, swaps{memory, n};
  Tridiagonal<T> tridiagonal{memory, n};

  constexpr HermitianEigen(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // Reads the lower triangle of a, at any scale, and overwrites a. Returns `info`.
  template <class Team>
  TLE_FN R solve(Team team, bool vectors, Effort effort = Effort::kFull,
                 bool parted = false) const {
    mirror_lower(team, a);
    const Normalized<R> input = normalize(team, a, kModerate<R>);
    Mask<R> open;
    if constexpr (in_registers<Team> && !is_solo<Team>) {
      open =
          diagonalize_in_registers(team, a, values, v, vectors, allowed(effort, kMaxJacobiSweeps));
    } else {
      open = diagonalize(team, vectors, effort);
      plan_sort(team, swaps, [&](int i, int j) { return values[i] < values[j]; });
      permute_rows(team, values.as_column(), swaps);
      if (vectors) permute_rows(team, v.transposed(), swaps);
    }
    assign(team, values.as_column(), [&](int i, int) { return values[i] * input.scale.up; });
    if (parted) {
      stir_alike(team, values, v);
      part_equal(team, values, true);
    }
    if (vectors) {
      TLE_UNROLL for (int j : team.share(0, n)) orient(v.col(j));
      team.sync();
    }
    return info_of(input.finite, select(open, R(1), R(0)));
  }

  template <class Team>
  TLE_FN Mask<R> diagonalize(Team team, bool vectors, Effort effort) const {
    const int sweeps = allowed(effort, kMaxJacobiSweeps);
    if (vectors) set_identity(team, v);
    if constexpr (is_solo<Team>) {
      if (in_registers<Team> || n <= kJacobiEighMax) {
        return hermitian_jacobi<false>(team, a, values, v, vectors, R(0) == R(0), sweeps);
      }
    }
    const Mask<R> graded = has_graded_variables(team, a);
    Mask<R> open = R(0) > R(0);
    if (any(graded)) open = diagonalize_graded(team, a, values, v, vectors, graded, sweeps);
    if (!any(!graded)) return open;
    clear_signs_of_zeros(team, a);
    return open || tridiagonal.solve(team, a, values, v, vectors, effort);
  }
};

}  // namespace tle
