// Least squares at a rank that does not depend on the units of the columns.
//
// Householder QR with column pivoting (Businger and Golub, "Linear least squares solutions by
// Householder transformations", 1965) and row pivoting (Powell and Reid, 1969) picks the basic
// columns A1. A column drops out as soon as rounding could account for what is left of it. So it
// is a combination of columns at least as large, A = A1 [I K] with a modest K, and no small column
// takes up the noise of a large one. Then A^+ = [I K]^+ A1^+.
#pragma once

#include "algorithms/householder.h"
#include "algorithms/least_squares.h"
#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/substitution.h"

namespace tle {

// The sum of term(i) for i in [first, last), with an error that does not grow with their number
// (Kahan, "Further remarks on reducing truncation errors", 1965).
template <class T, class Term>
TLE_FN T compensated_sum(int first, int last, Term term) {
  T sum = zero<T>(), lost = sum;
  TLE_UNROLL for (int i = first; i < last; ++i) {
    const T added = term(i) - lost, next = sum + added;
    lost = (next - sum) - added;
    sum = next;
  }
  return sum;
}

// `reflect`, by such sums.
template <bool kConjugate, class Team, class T>
TLE_FN void reflect_long(Team team, Vector<T> v, T tau, Matrix<T> a) {
  const auto component = [&](int i) { return i == 0 ? one<T>() : kConjugate ? conj(v[i]) : v[i]; };
  TLE_UNROLL for (int j : team.share(0, a.cols)) {
    const T w =
        tau * compensated_sum<T>(0, v.size, [&](int i) { return conj(component(i)) * a(i, j); });
    TLE_UNROLL for (int i = 0; i < v.size; ++i) a(i, j) = minus_product(a(i, j), component(i), w);
  }
  team.sync();
}

// What rounding may leave of a dependent column, in ulps of the terms that cancel in it: that of
// its entries, and that of `steps` reflectors.
template <class S>
TLE_OP S dependent_ulps(int steps) {
  return S(3) + sqrt(S(steps));
}

// Data that were centred or normalized have more noise than that. So where the basic columns are
// far from dependent themselves, a remainder within max(m, n) ulps, the usual cut-off, is noise
// too. That stops growing at kNoisyUlps, from where a remainder has two right digits. The slow
// decline of a polynomial's columns is no such step, and the limit falls with it below kSteady.
constexpr int kNoisyUlps = 128;
constexpr double kSteady = 1. / 16;

template <class T>
struct BasicColumns {
  using R = Real<T>;
  Workspace<R>& memory;
  int cols, steps, sides;
  // The usual rule instead: every column has the noise of the largest singular value.
  bool beside_largest;
  // Row j holds the coefficients of column j on the basic columns. In the end that is K^T.
  Matrix<T> z{memory, cols, steps}, y{memory, steps, sides};
  Matrix<R> sizes{memory, cols, 2};
  Vector<R> units = sizes.col(0), squares = sizes.col(1), keys{memory, cols};
  Vector<R> shares{memory, cols}, levels{memory, cols};
  Vector<R> row_swaps{memory, steps}, column_swaps{memory, steps};
  Vector<T> tau{memory, steps}, wide_tau{memory, steps};

  constexpr BasicColumns(Workspace<R>& memory, int cols, int steps, int sides, bool beside_largest)
      : memory(memory), cols(cols), steps(steps), sides(sides), beside_largest(beside_largest) {}

  // The leading rows of b <- a^+ b, or (a^T)^+ b if `transposed`. Returns the rank, and destroys a,
  // which must be finite. b has rows enough for either side, and w is scratch of the shape of z.
  template <class Team>
  TLE_RARE R solve(Team team, Matrix<T> a, Matrix<T> w, Matrix<T> b, bool transposed) const {
    const R rank = factor(team, a);
    const bool is_wide = any(rank < R(cols));
    if (is_wide) factor_wide(team, rank, w);
    const Matrix<T> left = corner(b, a.rows, sides), right = corner(b, cols, sides);
    if (transposed) {
      permute_rows(team, right, column_swaps);
      gather(team, rank, is_wide, w, right);
      solve_lower(team, corner(a, steps, steps).transposed(), y, Diagonal::kStored);
      assign(team, left, [&](int i, int j) { return basic(rank, i, j); });
      TLE_UNROLL for (int k = steps - 1; k >= 0; --k) {
        reflect_long<true>(team, a.col(k).from(k), conj(tau[k]), left.from(k, 0));
      }
      unpermute_rows(team, left, row_swaps);
    } else {
      permute_rows(team, left, row_swaps);
      TLE_UNROLL for (int k = 0; k < steps; ++k) {
        reflect_long<false>(team, a.col(k).from(k), conj(tau[k]), left.from(k, 0));
      }
      assign(team, y, [&](int i, int j) { return select(R(i) < rank, left(i, j), zero<T>()); });
      solve_upper(team, corner(a, steps, steps), y, Diagonal::kStored);
      spread(team, rank, is_wide, w, right);
      unpermute_rows(team, right, column_swaps);
    }
    return rank;
  }

 private:
  TLE_OP T basic(R rank, int i, int j) const {
    return i < steps ? select(R(i) < rank, y(i, j), zero<T>()) : zero<T>();
  }

  // Overwrites a with the QR factorization of its columns, each over its unit. Returns the rank.
  template <class Team>
  TLE_FN R factor(Team team, Matrix<T> a) const {
    const R common = beside_largest ? largest_entry(team, a) : R(0);
    TLE_UNROLL for (int j : team.share(0, cols)) {
      const Scale<R> scale(max(common, largest_of(a.col(j))));
      TLE_UNROLL for (int i = 0; i < a.rows; ++i) a(i, j) = a(i, j) * scale.down;
      units[j] = scale.up, squares[j] = real(dot(a.col(j), a.col(j)));
    }
    assign(team, z, [](int, int) { return zero<T>(); });
    const int longer = a.rows > cols ? a.rows : cols;
    const R least = dependent_ulps<Scalar<R>>(steps) * Limits<R>::ulp;
    const R most = (longer < kNoisyUlps ? longer : kNoisyUlps) * Limits<R>::ulp;
    R rank = 0, share = 1;
    TLE_UNROLL for (int k = 0; k < steps; ++k) {
      Mask<R> found = rank == R(k);
      const R tolerance = beside_largest ? R(longer * Limits<R>::ulp) : max(least, most * share);
      if (any(found)) found = drop_dependent_columns(team, a, k, tolerance, most * share);
      if (any(found)) {
        rank = select(found, R(k + 1), rank);
        eliminate(team, a, k);
        share = min(share, abs1(a(k, k)) / nonzero(terms_of(k, k) * R(kSteady)));
      } else if (team.leader()) {
        row_swaps[k] = column_swaps[k] = R(k), tau[k] = zero<T>();
      }
      team.sync();
      if (beside_largest && k == 0) {  // R's first row is about as long as that singular value
        assign(team, squares.as_column(), [&](int, int) { return real(dot(a.row(0), a.row(0))); });
      }
    }
    TLE_UNROLL for (int k : team.share(0, steps)) a(k, k) = nonzero(a(k, k));
    team.sync();
    return rank;
  }

  // The size of what cancels in column j after k steps.
  TLE_FN R terms_of(int j, int k) const {
    R sum = squares[j];
    TLE_UNROLL for (int i = 0; i < k; ++i) sum = sum + abs2(z(j, i)) * squares[i];
    return sqrt(sum);
  }

  // Clears what is left of those, and gives the others keys. Returns the lanes that have others.
  //
  // A wide matrix has so many columns that some lie on either side of any limit by chance. So there
  // the rest is `noisy` as a whole or not at all, and a column is cleared only beside far smaller
  // ones.
  template <class Team>
  TLE_FN Mask<R> drop_dependent_columns(Team team, Matrix<T> a, int k, R tolerance, R noisy) const {
    TLE_UNROLL for (int j : team.share(k, cols)) {
      const Vector<T> rest = a.col(j).from(k);
      const R length = sqrt(real(dot(rest, rest))), terms = terms_of(j, k);
      shares[j] = length / nonzero(terms), levels[j] = terms * units[j];
      keys[j] = max(length * units[j], R(Limits<R>::min));
    }
    team.sync();
    R sum = 0, highest = 0;
    TLE_UNROLL for (int j = k; cols > steps && j < cols; ++j) {
      sum = sum + abs2(shares[j]);
      highest = max(highest, select(shares[j] > tolerance, levels[j], R(0)));
    }
    const Mask<R> goes_on = sum >= R(cols > steps ? cols - k : 0) * abs2(noisy);
    TLE_UNROLL for (int j : team.share(k, cols)) {
      const auto independent = goes_on && shares[j] > tolerance;
      const auto stays = independent || (goes_on && levels[j] < R(4) * highest);
      TLE_UNROLL for (int i = k; i < a.rows; ++i) a(i, j) = select(stays, a(i, j), zero<T>());
      keys[j] = select(independent, keys[j], R(0));
    }
    team.sync();
    return largest_of(keys.from(k)) > R(0);
  }

  template <class Team>
  TLE_FN void eliminate(Team team, Matrix<T> a, int k) const {
    const R column = argmax(keys, k);
    swap_rows(team, a.transposed(), k, column);
    swap_rows(team, z, k, column);
    swap_rows(team, sizes, k, column);
    team.sync();
    const R row = argmax(a.col(k), k);
    team.sync();
    swap_rows(team, a, k, row);
    team.sync();

    const Vector<T> x = a.col(k).from(k);
    const Reflector<T> h(x[0], largest_of(x.from(1)), [&](R scale) {
      return compensated_sum<R>(1, x.size, [&](int i) { return abs2(x[i] * scale); });
    });
    team.sync();
    TLE_UNROLL for (int i : team.share(1, x.size)) x[i] = h.component(x[i]);
    if (team.leader())
      x[0] = T(h.beta), tau[k] = h.tau, row_swaps[k] = row, column_swaps[k] = column;
    team.sync();
    reflect_long<false>(team, x, conj(h.tau), a.from(k, k + 1));

    TLE_UNROLL for (int j : team.share(k + 1, cols)) {
      z(j, k) = a(k, j) / nonzero(h.beta);
      TLE_UNROLL for (int i = 0; i < k; ++i) z(j, i) = minus_product(z(j, i), z(k, i), z(j, k));
    }
  }

  // z <- K^T, and w <- the QR factorization of [I K]^T.
  template <class Team>
  TLE_FN void factor_wide(Team team, R rank, Matrix<T> w) const {
    assign(team, z, [&](int j, int i) {
      return select(R(j) < rank || is_zero(z(j, i)), zero<T>(), z(j, i) * (units[j] / units[i]));
    });
    assign(team, w, [&](int j, int i) {
      return i == j ? select(R(i) < rank, one<T>(), zero<T>()) : z(j, i);
    });
    qr_factor(team, w, wide_tau);
    TLE_UNROLL for (int k : team.share(0, steps)) w(k, k) = nonzero(w(k, k));
    team.sync();
  }

  // x <- [I K]^+ y, with y over the units. The basic part follows from the rest, so that the
  // rounding of the large unknowns cannot spoil the fit through the small ones.
  template <class Team>
  TLE_FN void spread(Team team, R rank, bool is_wide, Matrix<T> w, Matrix<T> x) const {
    assign(team, y, [&](int i, int j) { return y(i, j) / units[i]; });
    assign(team, x, [&](int i, int j) { return basic(rank, i, j); });
    if (!is_wide) return;
    solve_lower(team, corner(w, steps, steps).transposed(), corner(x, steps, sides),
                Diagonal::kStored);
    multiply_by_conjugate_q(team, w, wide_tau, x);
    assign(team, x, [&](int i, int j) { return select(R(i) < rank, zero<T>(), x(i, j)); });
    assign(team, y, [&](int i, int j) { return y(i, j) - product(z.col(i), x.col(j)); });
    assign(team, x, [&](int i, int j) { return x(i, j) + basic(rank, i, j); });
  }

  // The transpose of that map, from x to y.
  template <class Team>
  TLE_FN void gather(Team team, R rank, bool is_wide, Matrix<T> w, Matrix<T> x) const {
    assign(team, y, [&](int i, int j) { return select(R(i) < rank, x(i, j), zero<T>()); });
    if (is_wide) {
      assign(team, x, [&](int i, int j) {
        return select(R(i) < rank, zero<T>(), x(i, j) - product(z.row(i), y.col(j)));
      });
      multiply_by_adjoint_q(team, w, wide_tau, x);
      solve_upper(team, corner(w, steps, steps), corner(x, steps, sides), Diagonal::kStored);
      assign(team, y, [&](int i, int j) { return y(i, j) + x(i, j); });
    }
    assign(team, y, [&](int i, int j) { return basic(rank, i, j) / units[i]; });
  }

  static TLE_FN T product(Vector<T> u, Vector<T> v) {
    T sum = zero<T>();
    TLE_UNROLL for (int i = 0; i < u.size; ++i) sum = plus_product(sum, u[i], v[i]);
    return sum;
  }
};

}  // namespace tle
