// The repair of eigenvectors by inverse iteration (Ipsen, "Computing an eigenvector with inverse
// iteration", 1997). Balancing keeps the eigenvalues of a badly scaled matrix, but undoing it can
// magnify the errors of the vectors.
#pragma once

#include "algorithms/lu.h"

namespace tle {

// |a x - value x| / |x| in 1-norms; NaN if x is not finite, or zero.
template <class T, class R>
TLE_FN R residual_of(Matrix<T> a, Complex<R> value, Vector<Complex<R>> x) {
  R residual = 0, length = 0;
  TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
    Complex<R> sum = -(x[i] * value);
    TLE_UNROLL for (int k = 0; k < a.cols; ++k) sum = plus_product(sum, a(i, k), x[k]);
    residual = residual + abs1(sum);
    length = length + abs1(x[i]);
  }
  return residual / length;
}

// x <- a multiple of U^-1 x, which shrinks as the solution grows. No pivot may be zero.
template <class R>
TLE_FN void solve_upper_in_range(Matrix<Complex<R>> u, Vector<Complex<R>> x) {
  using C = Complex<R>;
  TLE_UNROLL for (int i = u.rows - 1; i >= 0; --i) {
    C sum = x[i];
    TLE_UNROLL for (int k = i + 1; k < u.rows; ++k) sum = minus_product(sum, u(i, k), x[k]);
    const Scale<R> above(peak(sum)), below(peak(u(i, i)));
    const auto growing = peak(sum) > R(1 << 20) * peak(u(i, i));
    const R down = select(growing, below.up * above.down, R(1));
    TLE_UNROLL for (int k = 0; k < u.rows; ++k) x[k] = x[k] * down;
    x[i] = sum * select(growing, above.down, below.down) / Divisor<C>(u(i, i) * below.down);
  }
}

// Scratch for repair_vectors.
template <class R>
struct InverseIteration {
  Matrix<Complex<R>> lu;
  Vector<Complex<R>> x;
  Vector<R> swaps;
};

// In the chosen lanes, replaces each column of v whose residual exceeds 8 ulp |a| by a better one,
// if there is one. The columns have, and keep, a largest entry near 1. Of a real matrix's conjugate
// pair, only the first is looked at.
//
// Elimination on a itself, unlike a unitary reduction, keeps the small components of a vector,
// which its derivative reads.
template <class Team, class T, class R>
TLE_RARE void repair_vectors(Team team, Matrix<T> a, Vector<Complex<R>> values,
                             Matrix<Complex<R>> v, Mask<R> chosen, InverseIteration<R> work) {
  using C = Complex<R>;
  const int n = a.rows;
  const R ulp = Limits<R>::ulp;
  R norm = 0;
  TLE_UNROLL for (int j = 0; j < n; ++j) {
    R column = 0;
    TLE_UNROLL for (int i = 0; i < n; ++i) column = column + abs1(a(i, j));
    norm = max(norm, column);
  }
  const R acceptable = R(8) * ulp * norm;
  const R down = Scale<R>(max(norm * R(1 / kModerate<R>), R(1))).down;

  TLE_UNROLL for (int j = 0; j < n; ++j) {
    R residual = residual_of(a, values[j], v.col(j));
    Mask<R> spoiled = chosen && residual > acceptable;
    if constexpr (!is_complex<T>) spoiled = spoiled && values[j].im >= R(0);
    if (!any(spoiled)) continue;

    const C shift = values[j] * down;
    const R rounding = ulp * peak(shift);
    assign(team, work.lu,
           [&](int i, int k) { return i == k ? C(a(i, k) * down) - shift : C(a(i, k) * down); });
    lu_factor(team, work.lu, work.swaps);
    TLE_UNROLL for (int k : team.share(0, n)) {
      const C raised = C(rounding + R(Limits<R>::root_min));
      work.lu(k, k) = select(is_zero(work.lu(k, k)), raised, work.lu(k, k));
    }
    team.sync();

    // First from the vector itself, which keeps those of a repeated eigenvalue apart. That fails at
    // an ill-conditioned eigenvalue. A step with U^H U then finds about the least residual there
    // is.
    TLE_UNROLL for (int attempt = 0; attempt < 2; ++attempt) {
      if (!any(spoiled)) break;
      const Matrix<C> x = work.x.as_column();
      if (attempt == 0) {
        assign(team, x, [&](int i, int) { return v(i, j) * (rounding + ulp); });
        permute_rows(team, x, work.swaps);
        solve_lower(team, work.lu, x, Diagonal::kUnit);
      } else {
        assign(team, x, [&](int i, int) { return C(sqrt(R(i + 2))); });  // no pattern cancels it
        if (team.leader())
          solve_upper_in_range(work.lu.transposed().reversed(), x.upside_down().col(0));
        team.sync();
        normalize(team, x);
        assign(team, x, [&](int i, int) { return conj(x(i, 0)); });
      }
      if (team.leader()) solve_upper_in_range(work.lu, work.x);
      team.sync();
      normalize(team, x);
      const R achieved = residual_of(a, values[j], work.x);
      const auto better = spoiled && achieved < residual;
      residual = select(better, achieved, residual);
      spoiled = spoiled && residual > acceptable;
      team.sync();
      assign(team, v.col(j).as_column(),
             [&](int i, int) { return select(better, work.x[i], v(i, j)); });
    }
  }
  team.sync();
}

}  // namespace tle
