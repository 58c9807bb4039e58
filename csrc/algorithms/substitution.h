// Triangular systems (Golub and Van Loan, Matrix Computations, section 3.1).
#pragma once

#include "algorithms/blocked.h"
#include "core/scaling.h"

namespace tle {

enum class Diagonal { kStored, kUnit };

// b <- L^-1 b, L being the lower triangle of l, by forward substitution.
template <class Team, class T>
TLE_FN void substitute_forward(Team team, Matrix<T> l, Matrix<T> b, Diagonal diagonal) {
  share_in_blocks<T>(team, b.cols, [&](int j, auto width) {
    TLE_UNROLL for (int i = 0; i < l.rows; ++i) {
      T x[width];
      TLE_UNROLL for (int c = 0; c < width; ++c) x[c] = b(i, j + c);
      TLE_UNROLL for (int k = 0; k < i; ++k) {
        TLE_UNROLL for (int c = 0; c < width; ++c) x[c] = minus_product(x[c], l(i, k), b(k, j + c));
      }
      if (diagonal == Diagonal::kStored) {
        const Divisor<T> pivot(l(i, i));
        TLE_UNROLL for (int c = 0; c < width; ++c) x[c] = x[c] / pivot;
      }
      TLE_UNROLL for (int c = 0; c < width; ++c) b(i, j + c) = x[c];
    }
  });
  team.sync();
}

// The same by halves, which turns most of the work into products.
template <class T>
__attribute__((noinline)) void substitute_by_halves(Matrix<T> l, Matrix<T> b, Diagonal diagonal) {
  if (l.rows <= kUnblockedMax) return substitute_forward(Solo(), l, b, diagonal);
  const int h = halfway(l.rows);
  substitute_by_halves(corner(l, h, h), corner(b, h, b.cols), diagonal);
  subtract_matrix_product<false>(l.from(h, 0).first_cols(h), b, b.from(h, 0));
  substitute_by_halves(l.from(h, h), b.from(h, 0), diagonal);
}

// The same for a GPU's members, which take a column each. A block of rows shares what it loads.
template <class Team, class T>
TLE_FN void substitute_by_rows(Team team, Matrix<T> l, Matrix<T> b, Diagonal diagonal) {
  for (int j : team.share(0, b.cols)) {
    share_in_blocks<T>(Solo(), l.rows, [&](int i, auto height) {
      T x[height];
      TLE_UNROLL for (int r = 0; r < height; ++r) x[r] = b(i + r, j);
      for (int k = 0; k < i; ++k) {
        TLE_UNROLL for (int r = 0; r < height; ++r) x[r] =
            minus_product(x[r], l(i + r, k), b(k, j));
      }
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        TLE_UNROLL for (int k = 0; k < r; ++k) x[r] = minus_product(x[r], l(i + r, i + k), x[k]);
        if (diagonal == Diagonal::kStored) x[r] = x[r] / Divisor<T>(l(i + r, i + r));
      }
      TLE_UNROLL for (int r = 0; r < height; ++r) b(i + r, j) = x[r];
    });
  }
  team.sync();
}

template <class Team, class T>
TLE_FN void solve_lower(Team team, Matrix<T> l, Matrix<T> b, Diagonal diagonal) {
  if constexpr (is_packed<T>) {
    if (l.rows > kMostUnhalved) return substitute_by_halves(l, b, diagonal);
  }
  if constexpr (is_solo<Team>) {
    substitute_forward(team, l, b, diagonal);
  } else {
    substitute_by_rows(team, l, b, diagonal);
  }
}

// b <- U^-1 b, U being the upper triangle of u.
template <class Team, class T>
TLE_FN void solve_upper(Team team, Matrix<T> u, Matrix<T> b, Diagonal diagonal) {
  solve_lower(team, u.reversed(), b.upside_down(), diagonal);
}

// LAPACK's code for a triangular matrix: the position of its first zero pivot, from 1, or 0.
template <class T>
TLE_FN Real<T> first_zero_pivot(Matrix<T> a) {
  Real<T> code = 0;
  TLE_UNROLL for (int k = (a.rows < a.cols ? a.rows : a.cols) - 1; k >= 0; --k) {
    code = select(is_zero(a(k, k)), Real<T>(k + 1), code);
  }
  return code;
}

}  // namespace tle
