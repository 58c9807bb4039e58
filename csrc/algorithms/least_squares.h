// Least-squares solutions of least norm (Golub and Van Loan, Matrix Computations, sections 5.3.3,
// 5.5 and 5.6.2): by QR where that proves the rank to be full, and else by the SVD of R.
#pragma once

#include "algorithms/blocked.h"
#include "algorithms/householder.h"
#include "algorithms/prepare.h"
#include "algorithms/singular_values.h"
#include "algorithms/substitution.h"

namespace tle {

// Brings a small magnitude up to 1, and one near overflow down by ulp. Any other stays as it is,
// because the small entries beside it could underflow.
template <class R>
struct SafeScale {
  R factor, inverse;

  TLE_OP explicit SafeScale(R magnitude) {
    using L = Limits<R>;
    const Scale<R> scale(min(magnitude, R(1)));
    const auto huge = magnitude > R(L::max * L::ulp);
    factor = select(huge, R(L::ulp), scale.down);
    inverse = select(huge, R(1 / L::ulp), scale.up);
  }
};

// Scales a and each column of b into a safe range, and gives the factors that undo that in the
// solution. A non-finite a becomes zero, and a square one may be `flipped` to its transpose.
// Returns the finite lanes.
template <class Team, class T, class R = Real<T>>
TLE_FN Mask<R> prepare_system(Team team, Matrix<T> a, Matrix<T> b, Vector<R> units, bool flipped) {
  const R largest = largest_entry(team, a);
  const Mask<R> finite = is_finite(largest);
  const SafeScale<R> scale(largest);
  assign(team, a, [&](int i, int j) { return select(finite, a(i, j) * scale.factor, zero<T>()); });
  TLE_UNROLL for (int j : team.share(0, b.cols)) {
    const SafeScale<R> column(largest_entry(Solo(), b.col(j).as_column()));
    TLE_UNROLL for (int i = 0; i < b.rows; ++i) b(i, j) = b(i, j) * column.factor;
    units[j] = scale.factor * column.inverse;
  }
  TLE_UNROLL for (int i : team.share(0, flipped ? a.cols : 0)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) {
      const T held = a(i, j);
      a(i, j) = a(j, i);
      a(j, i) = held;
    }
  }
  team.sync();
  return finite;
}

// b <- Q^H b, for the Q that qr_factor has left in a and tau.
template <class Team, class T>
TLE_FN void multiply_by_adjoint_q(Team team, Matrix<T> a, Vector<T> tau, Matrix<T> b) {
  TLE_UNROLL for (int k = 0; k < a.cols; ++k) {
    reflect(team, a.col(k).from(k), conj(tau[k]), b.from(k, 0));
  }
}

// b <- conj(Q) times the leading rows of b, for the thin Q.
template <class Team, class T>
TLE_FN void multiply_by_conjugate_q(Team team, Matrix<T> a, Vector<T> tau, Matrix<T> b) {
  assign(team, b.from(a.cols, 0), [](int, int) { return zero<T>(); });
  TLE_UNROLL for (int k = a.cols - 1; k >= 0; --k) {
    reflect<true>(team, a.col(k).from(k), conj(tau[k]), b.from(k, 0));
  }
}

// The pseudoinverse of a tall matrix a = Q R, in factored form.
template <class T>
struct LeastSquares {
  using R = Real<T>;
  Workspace<R>& memory;
  int m, n;
  Matrix<T> a{memory, m, n}, r = corner(a, n, n);
  Vector<T> tau{memory, n}, inner{memory, n};
  TallSvd<T> svd{memory, n, n, n};

  constexpr LeastSquares(Workspace<R>& memory, int m, int n) : memory(memory), m(m), n(n) {}

  struct Rank {
    R count;
    Mask<R> deficient, open;  // open: the SVD did not converge
  };

  // Factors a, which must be finite. Singular values at or below rcond times the largest count as
  // zero. Where any does, r becomes the identity, and R^+ is conj(svd.w) diag(svd.s) svd.u^H.
  template <class Team>
  TLE_FN Rank factor(Team team, R rcond) const {
    qr_factor(team, a, tau);
    const Mask<R> doubtful = !is_well_conditioned(team, rcond);
    if (!any(doubtful)) return {R(n), doubtful, doubtful};
    // On a copy: once this object's address has escaped, Clang no longer knows its sizes.
    return LeastSquares(*this).decompose(team, rcond, doubtful);
  }

  // Whether rcond |R| |R^-1| is well below 1 in the Frobenius norm, which bounds the 2-norm.
  template <class Team>
  TLE_FN Mask<R> is_well_conditioned(Team team, R rcond) const {
    const Scale<R> scale(largest_entry(team, r.transposed(), Part::kLower));
    const R level = sqrt(upper_norm2(team, r, scale.down)) * rcond * scale.up;
    const Matrix<T> x = svd.u;
    share_in_blocks<T>(team, n, [&](int j, auto width) {
      const int end = j + width;
      const Matrix<T> block = corner(x, end, end).from(0, j);
      assign(Solo(), block, [&](int i, int c) { return i == j + c ? T(level) : zero<T>(); });
      solve_upper(Solo(), corner(r, end, end), block, Diagonal::kStored);
    });
    team.sync();
    return upper_norm2(team, x, R(1)) < R(0.5);
  }

  // The squared Frobenius norm of the upper triangle of y, times `down`.
  template <class Team>
  TLE_FN R upper_norm2(Team team, Matrix<T> y, R down) const {
    TLE_UNROLL for (int j : team.share(0, n)) {
      R sum = 0;
      TLE_UNROLL for (int i = 0; i <= j; ++i) sum = sum + abs2(y(i, j) * down);
      svd.s[j] = sum;
    }
    team.sync();
    R sum = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) sum = sum + svd.s[j];
    team.sync();
    return sum;
  }

  template <class Team>
  TLE_RARE Rank decompose(Team team, R rcond, Mask<R> doubtful) const {
    assign(team, svd.a, [&](int i, int j) { return i <= j ? r(i, j) : zero<T>(); });
    const Scale<R> scale = normalize(team, svd.a, kModerate<R>).scale;
    const Mask<R> open = svd.solve(team, true);

    R count = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) {
      count = select(svd.s[j] > rcond * svd.s[0], R(j + 1), count);
    }
    // The SVD may leave noise where R's diagonal shows an exact zero.
    count = select(first_zero_pivot(r) == R(0), count, min(count, R(n - 1)));
    count = select(doubtful, count, R(n));
    const Mask<R> deficient = count < R(n);
    team.sync();
    TLE_UNROLL for (int j : team.share(0, n)) {
      svd.s[j] = select(R(j) < count, scale.down / svd.s[j], R(0));
      TLE_UNROLL for (int i = 0; i <= j; ++i) {
        r(i, j) = select(deficient, i == j ? one<T>() : zero<T>(), r(i, j));
      }
    }
    team.sync();
    return {count, deficient, open && deficient};
  }

  // The first n rows of b <- a^+ b.
  template <class Team>
  TLE_FN void solve(Team team, Rank rank, Matrix<T> b) const {
    multiply_by_adjoint_q(team, a, tau, b);
    const Matrix<T> x = corner(b, n, b.cols);
    solve_upper(team, r, x, Diagonal::kStored);
    if (any(rank.deficient)) truncate(team, rank.deficient, svd.w, svd.u, x);
  }

  // b <- (a^T)^+ times the first n rows of b. That is conj(Q) (R^T)^+.
  template <class Team>
  TLE_FN void solve_transposed(Team team, Rank rank, Matrix<T> b) const {
    const Matrix<T> x = corner(b, n, b.cols);
    solve_lower(team, r.transposed(), x, Diagonal::kStored);
    if (any(rank.deficient)) truncate(team, rank.deficient, svd.u, svd.w, x);
    multiply_by_conjugate_q(team, a, tau, b);
  }

  // x <- conj(left) diag(svd.s) right^H x, in the deficient lanes.
  template <class Team>
  TLE_FN void truncate(Team team, Mask<R> deficient, Matrix<T> left, Matrix<T> right,
                       Matrix<T> x) const {
    TLE_UNROLL for (int c = 0; c < x.cols; ++c) {
      TLE_UNROLL for (int j : team.share(0, n)) {
        T sum = zero<T>();
        TLE_UNROLL for (int i = 0; i < n; ++i) sum = plus_product(sum, conj(right(i, j)), x(i, c));
        inner[j] = sum * svd.s[j];
      }
      team.sync();
      TLE_UNROLL for (int i : team.share(0, n)) {
        T sum = zero<T>();
        TLE_UNROLL for (int j = 0; j < n; ++j) sum = plus_product(sum, conj(left(i, j)), inner[j]);
        x(i, c) = select(deficient, sum, x(i, c));
      }
      team.sync();
    }
  }
};

}  // namespace tle
