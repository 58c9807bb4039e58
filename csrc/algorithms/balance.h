// Permutation and scaling ahead of the QR iteration (Parlett and Reinsch, "Balancing a matrix for
// calculation of eigenvalues and eigenvectors", 1969). Both are serial: a team's leader runs them.
#pragma once

#include "algorithms/exponents.h"
#include "algorithms/order.h"
#include "algorithms/prepare.h"

namespace tle {

// Moves each row before `end` that is zero off the diagonal, among those that are left, to the top,
// by a similarity. Returns how many there are.
template <class T>
TLE_RARE Real<T> isolate_rows(Matrix<T> a, Vector<Real<T>> swaps, Real<T> end) {
  using R = Real<T>;
  const int n = a.rows;
  R count = 0;
  TLE_UNROLL for (int k = 0; k + 1 < n; ++k) {
    R partner = n;
    TLE_UNROLL for (int i = n - 1; i >= k; --i) {
      R largest = 0;
      TLE_UNROLL for (int j = k; j < n; ++j) {
        if (j != i) largest = max(largest, peak(a(i, j)));
      }
      partner = select(largest == R(0), R(i), partner);
    }
    const auto found = count == R(k) && partner < end;
    if (!any(found)) break;
    count = select(found, count + 1, count);
    swaps[k] = select(found, partner, R(k));
    swap_rows(Solo(), a, k, swaps[k]);
    swap_rows(Solo(), a.transposed(), k, swaps[k]);
  }
  return count;
}

// a <- D^-1 a D, with D = 2^exponents, so that within the block from `first` up to `end` each row
// has about the 2-norm of its column. The norms include the diagonal, which stops needless scaling
// (James, Langou and Lowery, "On matrix balancing and eigenvector computation", 2014). Entries
// outside the block are left as they are.
template <class T>
TLE_RARE void balance_block(Matrix<T> a, Vector<Real<T>> exponents, Real<T> first, Real<T> end) {
  using R = Real<T>;
  const int n = a.rows;
  const auto inside = [&](int i) { return first <= R(i) && R(i) < end; };
  // 1-norms would scale a Hessenberg matrix so far that its values leave their backward error.
  const auto length = [&](Vector<T> x) {
    R largest = 0, sum = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) largest =
        select(inside(j), max(largest, peak(x[j])), largest);
    const Scale<R> scale(largest);
    TLE_UNROLL for (int j = 0; j < n; ++j) sum =
        select(inside(j), sum + abs2(x[j] * scale.down), sum);
    return sqrt(sum) * scale.up;
  };
  // Along a chain, as in a tridiagonal matrix, the scales diffuse: that takes n^2 sweeps.
  for (int sweep = 0; sweep < 32 + n * n; ++sweep) {
    bool changed = false;
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      const R row = length(a.row(i)), col = length(a.col(i));
      // At this ratio a factor of 2 lowers row + col by a twentieth.
      const auto uneven =
          inside(i) && max(row, col) > R(2.34) * min(row, col) && min(row, col) > R(0);
      if (!any(uneven)) continue;
      changed = true;
      const Scale<R> f(select(uneven, sqrt(R(2) * row) / sqrt(col), R(1)));
      exponents[i] = exponents[i] + f.exponent();
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        if (j == i) continue;
        a(i, j) = a(i, j) * select(inside(j), f.down, R(1));
        a(j, i) = a(j, i) * select(inside(j), f.up, R(1));
      }
    }
    if (!changed) break;
  }
}

// Gives the entries outside the block the scaling that balance_block gave those inside. The
// isolated rows and columns get exponents too, such that none of their entries exceeds `ceiling`.
template <class T>
TLE_RARE void scale_border(Matrix<T> a, Vector<Real<T>> exponents, Real<T> first, Real<T> end,
                           Real<T> ceiling) {
  using R = Real<T>;
  const int n = a.rows;
  const R top = exponent_of(ceiling);
  const auto excess = [&](T x, R shift) {
    return select(is_zero(x), R(0), exponent_of(peak(x)) + shift - top);
  };
  // The matrix is block triangular, so the rows above the block can be settled from the last to the
  // first, given the columns after it.
  TLE_UNROLL for (int j = 1; j < n; ++j) {
    R most = 0;
    TLE_UNROLL for (int i = 0; i < j; ++i) {
      most = select(R(i) >= first, max(most, excess(a(i, j), -exponents[i])), most);
    }
    exponents[j] = select(R(j) >= end, -most, exponents[j]);
  }
  TLE_UNROLL for (int i = n - 2; i >= 0; --i) {
    R most = 0;
    TLE_UNROLL for (int j = i + 1; j < n; ++j) most = max(most, excess(a(i, j), exponents[j]));
    exponents[i] = select(R(i) < first, most, exponents[i]);
    TLE_UNROLL for (int j = i + 1; j < n; ++j) {
      const auto outside = R(i) < first || R(j) >= end;
      a(i, j) = times_power_of_two(a(i, j), select(outside, exponents[j] - exponents[i], R(0)));
    }
  }
}

// The similarity D^-1 P^T A P D. The permutation P leaves a block between two triangles, whose
// eigenvalues stay exact. D holds powers of two, of any size.
template <class T>
struct Balance {
  using R = Real<T>;
  // The largest entry that the sums have room for.
  static constexpr Scalar<R> kLargest = 0x1p-16 / Limits<R>::min;
  // Up to this size, looking for a grading would be a noticeable share of the work.
  static constexpr int kMostUnsorted = 8;
  Workspace<R>& memory;
  int n;
  Vector<R> row_swaps{memory, n}, column_swaps{memory, n}, exponents{memory, n};

  constexpr Balance(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // a <- P^T a P, and b <- D^-1 a D. Returns the lanes in which D is not the identity.
  template <class Team>
  TLE_FN Mask<R> apply(Team team, Matrix<T> a, Matrix<T> b) const {
    if (team.leader()) apply(a, b);
    team.sync();
    Mask<R> scaled = R(0) > R(0);
    TLE_UNROLL for (int i = 0; i < n; ++i) scaled = scaled || exponents[i] != R(0);
    return scaled;
  }

  TLE_FN void apply(Matrix<T> a, Matrix<T> b) const {
    R least = Limits<R>::max;
    Mask<R> uneven = R(0) > R(0);
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      row_swaps[i] = column_swaps[i] = R(i), exponents[i] = 0;
      R row = 0, col = 0;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        row = row + abs1(a(i, j)), col = col + abs1(a(j, i));
        least = min(least, abs1(a(i, j)));
        b(i, j) = a(i, j);
      }
      uneven = uneven || max(row, col) > R(4) * min(row, col);
    }
    R first = 0, end = n;
    if (any(least == R(0))) {
      end = end - isolate_rows(a.reversed(), row_swaps, end);
      first = isolate_rows(a.transposed(), column_swaps, end);
      assign(Solo(), b, [&](int i, int j) { return a(i, j); });
      uneven = uneven || end - first < R(n);
    }
    if (n > kMostUnsorted) sort_graded(a, b, least > R(0));
    if (!any(uneven)) return;
    balance_block(b, exponents, first, select(uneven, end, first));

    // Scales this close to each other gain little, and would call for a check of the vectors.
    R lowest = 0, highest = 0;
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      lowest = min(lowest, exponents[i]), highest = max(highest, exponents[i]);
    }
    const auto worthwhile = highest - lowest > R(2);
    TLE_UNROLL for (int i = 0; i < n; ++i) exponents[i] = select(worthwhile, exponents[i], R(0));
    assign(Solo(), b, [&](int i, int j) { return select(worthwhile, b(i, j), a(i, j)); });
    if (any(worthwhile && end - first < R(n))) {
      scale_border(b, exponents, first, end, largest_entry(Solo(), b));
    }
  }

  // v <- D v, with a largest entry near 1 in each column.
  template <class Team>
  TLE_FN void unscale(Team team, Matrix<Complex<R>> v, Mask<R> scaled) const {
    TLE_UNROLL for (int j : team.share(0, n)) {
      const R down = Scale<R>(largest_of(v.col(j))).down;
      TLE_UNROLL for (int i = 0; i < n; ++i) v(i, j) = v(i, j) * down;
      if (any(scaled)) scale_entries(v.col(j), exponents);
    }
    team.sync();
  }

  // v <- P v.
  template <class Team>
  TLE_FN void unpermute(Team team, Matrix<Complex<R>> v) const {
    Mask<R> moved = R(0) > R(0);
    TLE_UNROLL for (int k = 0; k < n; ++k) {
      moved = moved || row_swaps[k] != R(k) || column_swaps[k] != R(k);
    }
    if (!any(moved)) return;
    unpermute_rows(team, v, column_swaps);
    unpermute_rows(team, v.upside_down(), row_swaps);
  }

 private:
  // The QR iteration keeps the small eigenvalues of a graded matrix if they come last. This sorts
  // a and its copy b so, in the lanes that have no zeros and so have made no swaps.
  TLE_FN void sort_graded(Matrix<T> a, Matrix<T> b, Mask<R> dense) const {
    const Vector<R> swaps = exponents;
    const R down = Scale<R>(largest_entry(Solo(), a)).down;
    R least = Limits<R>::max, most = 0;
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      R size = 0;  // squared, and whatever the units
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        size = max(size, peak(a(i, j)) * down * (peak(a(j, i)) * down));
      }
      b(i, i) = T(size), least = min(least, size), most = max(most, size);
    }
    const auto graded = dense && least * R(0x1p16) < most;
    if (any(graded)) {
      plan_sort(Solo(), swaps,
                [&](int i, int j) { return graded && real(b(i, i)) > real(b(j, j)); });
      permute_rows(Solo(), a, swaps);
      permute_rows(Solo(), a.transposed(), swaps);
      TLE_UNROLL for (int i = 0; i < n; ++i) {
        column_swaps[i] = max(column_swaps[i], swaps[i]), swaps[i] = 0;
      }
    }
    assign(Solo(), b, [&](int i, int j) { return a(i, j); });
  }

  static TLE_RARE void scale_entries(Vector<Complex<R>> x, Vector<R> exponents) {
    R top = -Limits<R>::max;
    TLE_UNROLL for (int i = 0; i < x.size; ++i) {
      top = select(is_zero(x[i]), top, max(top, exponent_of(peak(x[i])) + exponents[i]));
    }
    TLE_UNROLL for (int i = 0; i < x.size; ++i) x[i] = times_power_of_two(x[i], exponents[i] - top);
  }
};

}  // namespace tle
