// The singular value decomposition of a tall matrix, by the method that suits its size.
#pragma once

#include "algorithms/bidiagonal.h"
#include "algorithms/one_sided_jacobi.h"
#include "algorithms/order.h"
#include "core/tuning.h"

namespace tle {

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

  // The norm of a must be near 1. Returns the lanes that did not converge.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, bool vectors) const {
    if constexpr (is_solo<Team>) {
      if (m <= kJacobiSvdMax) return by_jacobi(vectors);
    }
    const Mask<R> open = bidiagonal.solve(team, a, u, s, w, vectors);
    if (vectors) assign(team, w, [&](int i, int j) { return w(i, j) * times_sign(R(1), s[j]); });
    assign(team, s.as_column(), [&](int i, int) { return abs(s[i]); });
    sort(team, u, vectors);
    return open;
  }

  TLE_FN Mask<R> by_jacobi(bool vectors) const {
    const Mask<R> open = orthogonalize_columns(a, w, vectors);
    TLE_UNROLL for (int j = 0; j < n; ++j) {
      R largest = 0, sum = 0;
      TLE_UNROLL for (int i = 0; i < m; ++i) largest = max(largest, peak(a(i, j)));
      const Scale<R> scale(largest);
      TLE_UNROLL for (int i = 0; i < m; ++i) sum = sum + abs2(a(i, j) * scale.down);
      s[j] = sqrt(sum) * scale.up;
    }
    sort(Solo(), a, vectors);
    if (!vectors) return open;
    // Dividing the columns by s would fail where s is zero or noise. Their QR factorization has a
    // diagonal R, and an orthonormal Q whatever the rank. Adding zero clears the signs of zeros,
    // which depend on the neighbouring lanes and would steer the reflectors.
    assign(Solo(), a, [&](int i, int j) { return a(i, j) + zero<T>(); });
    qr_factor(Solo(), a, bidiagonal.left_tau);
    form_q(Solo(), a, bidiagonal.left_tau, 0, u);
    assign(Solo(), w, [&](int i, int j) { return w(i, j) * times_sign(R(1), real(a(j, j))); });
    return open;
  }

  template <class Team>
  TLE_FN void sort(Team team, Matrix<T> left, bool vectors) const {
    plan_sort(team, swaps, [&](int i, int j) { return s[i] > s[j]; });
    permute_rows(team, s.as_column(), swaps);
    if (!vectors) return;
    permute_rows(team, left.first_cols(n).transposed(), swaps);
    permute_rows(team, w.transposed(), swaps);
  }
};

}  // namespace tle
