// Eigenvalues and eigenvectors from a Schur form (Golub and Van Loan, Matrix Computations,
// section 7.6.4).
#pragma once

#include "algorithms/schur.h"

namespace tle {

// Also keeps the z of each 2x2 block in `tops`. Near a double eigenvalue the square root magnifies
// rounding, so a second evaluation, compiled differently, would not match these eigenvalues.
template <class Team, class T>
TLE_FN void schur_eigenvalues(Team team, Matrix<T> h, Vector<Complex<Real<T>>> values,
                              Vector<Complex<Real<T>>> tops) {
  using C = Complex<Real<T>>;
  assign(team, values.as_column(), [&](int k, int) { return C(h(k, k)); });
  if constexpr (!is_complex<T>) {
    if (team.leader()) {
      TLE_UNROLL for (int k = 0; k + 1 < h.rows; ++k) {
        const auto block = !is_zero(h(k + 1, k));
        const BlockEigenvalues<T> pair(h(k, k), h(k, k + 1), h(k + 1, k), h(k + 1, k + 1));
        tops[k] = select(block, pair.z, one<C>());
        values[k] = select(block, pair.first, values[k]);
        values[k + 1] = select(block, pair.second, values[k + 1]);
      }
    }
    team.sync();
  }
}

// Turns a real Schur form (h, z) into a complex one (t, q), with one rotation for each 2x2 block.
// Only the entries of t above the diagonal are meaningful.
template <class Team, class R>
TLE_FN void triangularize(Team team, Matrix<R> h, Matrix<R> z, Vector<Complex<R>> tops,
                          Matrix<Complex<R>> t, Matrix<Complex<R>> q) {
  using C = Complex<R>;
  const int n = h.rows;
  assign(team, t, [&](int i, int j) { return C(h(i, j)); });
  assign(team, q, [&](int i, int j) { return C(z(i, j)); });
  TLE_UNROLL for (int k = 0; k + 1 < n; ++k) {
    const R below = h(k + 1, k);
    if (!any(!is_zero(below))) continue;
    const C top = tops[k];
    const R down = Scale<R>(max(peak(top), abs(below))).down;
    const R length = sqrt(abs2(top * down) + abs2(below * down)), s = below * down / length;
    const C c = top * down / length;
    TLE_UNROLL for (int j : team.share(k, n)) rotate(t(k, j), t(k + 1, j), conj(c), s);
    team.sync();
    TLE_UNROLL for (int i : team.share(0, k + 1)) rotate(t(i, k), t(i, k + 1), c, s);
    TLE_UNROLL for (int i : team.share(0, n)) rotate(q(i, k), q(i, k + 1), c, s);
    team.sync();
  }
}

// weights[j] <- the smaller of the 1-norms of row j and column j.
template <class Team, class T>
TLE_FN void weigh_coordinates(Team team, Matrix<T> a, Vector<Real<T>> weights) {
  assign(team, weights.as_column(), [&](int j, int) {
    Real<T> row = 0, col = 0;
    TLE_UNROLL for (int i = 0; i < a.rows; ++i) row = row + abs1(a(j, i)),
                                                col = col + abs1(a(i, j));
    return min(row, col);
  });
}

// How large rounding can be in the Schur form along a Schur vector: some ulps of the weights where
// that vector lies. In the small part of a graded matrix that is far below an ulp of the whole.
template <class T>
TLE_FN Real<T> noise_along(Vector<T> x, Vector<Real<T>> weights) {
  Real<T> sum = 0;
  TLE_UNROLL for (int j = 0; j < x.size; ++j) sum = sum + abs2(x[j] * weights[j]);
  return sqrt(sum) * Real<T>(4 * Limits<Real<T>>::ulp);
}

template <class Team, class R>
TLE_FN void estimate_noise(Team team, Matrix<Complex<R>> q, Vector<R> weights, Vector<R> noise) {
  assign(team, noise.as_column(), [&](int k, int) { return noise_along(q.col(k), weights); });
}

// A conjugate pair whose block is a multiple of the identity but for rounding gets the vector (i,
// 1), which is orthogonal to its conjugate. Its own could be all but real.
template <class Team, class R>
TLE_FN void separate_tied_pairs(Team team, Matrix<R> h, Matrix<R> z, Vector<R> weights,
                                Vector<Complex<R>> tops) {
  const R most = largest_of(weights) * R(4 * Limits<R>::ulp);
  TLE_UNROLL for (int k : team.share(0, h.rows - 1)) {
    const R coupling = max(abs(h(k, k + 1)), abs(h(k + 1, k)));
    const auto suspect = tops[k].im != R(0) && coupling <= most;
    if (!any(suspect)) continue;
    const R level = max(noise_along(z.col(k), weights), noise_along(z.col(k + 1), weights));
    tops[k] = select(suspect && coupling <= level, Complex<R>(R(0), abs(h(k + 1, k))), tops[k]);
  }
  team.sync();
}

// Overwrites the Schur vectors q with eigenvectors of any length. t, of moderate norm, is
// triangular with the diagonal `values`; its lower triangle is used as scratch.
template <class Team, class R>
TLE_FN void schur_eigenvectors(Team team, Matrix<Complex<R>> t, Vector<Complex<R>> values,
                               Vector<R> noise, Matrix<Complex<R>> q) {
  using C = Complex<R>;
  const int n = t.rows;
  const R ulp = Limits<R>::ulp;
  TLE_UNROLL for (int k : team.share(0, n)) {
    const Vector<C> x = t.row(k);
    const R least_gap = max(ulp * abs1(values[k]), R(0x1p20 * Limits<R>::root_min));
    R largest = 1;
    x[k] = one<C>();
    TLE_UNROLL for (int i = k - 1; i >= 0; --i) {
      C sum = zero<C>();
      TLE_UNROLL for (int j = i + 1; j <= k; ++j) sum = plus_product(sum, t(i, j), x[j]);
      // A repeated eigenvalue whose coupling is only rounding has independent vectors. A defective
      // one is moved by the least gap, and gets a vector nearly parallel to its twin's.
      C gap = values[k] - values[i];
      const R level = max(noise[i], noise[k]);
      sum = select(abs1(gap) <= level && abs1(sum) <= level * largest, zero<C>(), sum);
      gap = select(abs1(gap) < least_gap, C(least_gap), gap);
      x[i] = sum * (conj(gap) / abs2(gap));
      largest = max(largest, peak(x[i]));
      const auto growing = largest > R(1 << 20);  // one more step from here cannot overflow
      if (!any(growing)) continue;
      const R down = select(growing, Scale<R>(largest).down, R(1));
      TLE_UNROLL for (int j = i; j <= k; ++j) x[j] = x[j] * down;
      largest = largest * down;
    }
  }
  team.sync();
  share_in_blocks<C>(team, n, [&](int i, auto height) {
    TLE_UNROLL for (int k = n - 1; k >= 0; --k) {
      C sum[height];
      TLE_UNROLL for (int r = 0; r < height; ++r) sum[r] = q(i + r, 0) * t(k, 0);
      TLE_UNROLL for (int j = 1; j <= k; ++j) {
        TLE_UNROLL for (int r = 0; r < height; ++r) sum[r] =
            plus_product(sum[r], q(i + r, j), t(k, j));
      }
      TLE_UNROLL for (int r = 0; r < height; ++r) q(i + r, k) = sum[r];
    }
  });
  team.sync();
}

}  // namespace tle
