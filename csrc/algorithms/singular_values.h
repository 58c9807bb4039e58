// The singular value decomposition of a tall matrix, by the method that suits its size and its
// scales.
#pragma once

#include "algorithms/bidiagonal.h"
#include "algorithms/grading.h"
#include "algorithms/one_sided_jacobi.h"
#include "algorithms/order.h"
#include "algorithms/registers.h"
#include "core/tuning.h"

namespace tle {

// Sorts s downwards and, if wanted, the columns of u and w with it.
template <class Team, class T>
TLE_FN void sort_singular_values(Team team, Vector<Real<T>> s, Matrix<T> u, Matrix<T> w,
                                 Vector<Real<T>> swaps, bool vectors) {
  plan_sort(team, swaps, [&](int i, int j) { return s[i] > s[j]; });
  permute_rows(team, s.as_column(), swaps);
  if (!vectors) return;
  permute_rows(team, u.first_cols(s.size).transposed(), swaps);
  permute_rows(team, w.transposed(), swaps);
}

template <class T>
TLE_FN Real<T> length_of(Vector<T> x) {
  const Scale<Real<T>> scale(largest_of(x));
  Real<T> sum = 0;
  TLE_UNROLL for (int i = 0; i < x.size; ++i) sum = sum + abs2(x[i] * scale.down);
  return sqrt(sum) * scale.up;
}

// Gives the graded lanes of a orthogonal columns of descending length; s and swaps are scratch.
template <class Team, class T>
TLE_RARE Mask<Real<T>> orthogonalize_graded(Team team, Matrix<T> a, Matrix<T> w, Vector<Real<T>> s,
                                            Vector<Real<T>> swaps, bool vectors,
                                            Mask<Real<T>> graded, int sweeps) {
  const auto open = orthogonalize_columns<true>(team, a, w, vectors, graded, sweeps);
  assign(team, s.as_column(),
         [&](int j, int) { return select(graded, length_of(a.col(j)), Real<T>(0)); });
  sort_singular_values(team, s, a, w, swaps, vectors);
  if (!vectors) permute_rows(team, a.transposed(), swaps);
  return open;
}

// a = u diag(s) w^T, with s descending. The plain transpose makes a wide matrix the same problem
// with u and w exchanged.
template <class T>
struct TallSvd {
  using R = Real<T>;
  Workspace<R>& memory;
  int m, n, u_cols;
  Matrix<T> a{memory, m, n}, u{memory, m, u_cols}, w{memory, n, n};
  Vector<R> s{memory, n}, swaps{memory, n};
  Bidiagonal<T> bidiagonal{memory, n};

  constexpr TallSvd(Workspace<R>& memory, int m, int n, int u_cols)
      : memory(memory), m(m), n(n), u_cols(u_cols) {}

  // The norm of a must be moderate (prepare.h). Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, bool vectors, Effort effort = Effort::kFull) const {
    const int sweeps = allowed(effort, kMaxJacobiSweeps);
    if constexpr (in_registers<Team> && !is_solo<Team>) {
      return svd_in_registers(team, a, u, s, w, bidiagonal.left_tau, vectors, sweeps);
    }
    if (vectors) set_identity(team, w);
    if constexpr (is_solo<Team>) {
      if (in_registers<Team> || m <= kJacobiSvdMax) return by_jacobi(vectors, sweeps);
    }
    const Mask<R> graded = has_graded_rows_or_columns(team, a);
    Mask<R> open = R(0) > R(0);
    if (any(graded)) open = orthogonalize_graded(team, a, w, s, swaps, vectors, graded, sweeps);
    clear_signs_of_zeros(team, a);
    open = open || bidiagonal.solve(team, a, u, s, w, vectors, graded, effort);
    if (vectors) assign(team, w, [&](int i, int j) { return w(i, j) * times_sign(R(1), s[j]); });
    assign(team, s.as_column(), [&](int i, int) { return abs(s[i]); });
    sort_singular_values(team, s, u, w, swaps, vectors);
    return open;
  }

  TLE_FN Mask<R> by_jacobi(bool vectors, int sweeps) const {
    const Mask<R> open = orthogonalize_columns<false>(Solo(), a, w, vectors, R(0) == R(0), sweeps);
    TLE_UNROLL for (int j = 0; j < n; ++j) s[j] = length_of(a.col(j));
    sort_singular_values(Solo(), s, a, w, swaps, vectors);
    if (!vectors) return open;
    // Dividing the columns by s would fail where s is zero or noise. Their QR factorization has a
    // diagonal R, and an orthonormal Q whatever the rank.
    clear_signs_of_zeros(Solo(), a);
    qr_factor(Solo(), a, bidiagonal.left_tau);
    form_q(Solo(), a, bidiagonal.left_tau, 0, u);
    assign(Solo(), w, [&](int i, int j) { return w(i, j) * times_sign(R(1), real(a(j, j))); });
    return open;
  }
};

}  // namespace tle
