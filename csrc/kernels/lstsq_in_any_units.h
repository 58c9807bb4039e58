// The X of least norm that minimizes |A X - B|, and A's rank, whatever the units of its columns or,
// `by_rows`, of its rows. So the systems of A and of its adjoint can have the same rank. With
// `beside_largest` the units do count, as in LAPACK's xGELSY at a cut-off of max(m, n) ulps.
//
// A plain QR factorization serves where it shows that rank to be full.
#pragma once

#include "algorithms/basic_columns.h"
#include "algorithms/least_squares.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct LstsqInAnyUnits {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), (m,k) -> (n,k), int(), info",
                                       "by_rows beside_largest", Split::kColumns};
  static constexpr int kByRows = signature.flag("by_rows");
  static constexpr int kBesideLargest = signature.flag("beside_largest");
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kQr;
  // QR of the transpose mixes the units, which may cost this factor in accuracy.
  static constexpr int kMostMixing = 4096;
  // What centring may leave of the mean of a right-hand side, beside its largest entry.
  static constexpr int kCentringUlps = 32;
  Workspace<R>& memory;
  Problem p;
  int m = p.longer(), n = p.shorter();
  Matrix<T> a{memory, m, n}, b{memory, m, p.k}, kept_a{memory, m, n}, kept_b{memory, m, p.k};
  Vector<T> tau{memory, n};
  Vector<R> rank{memory, 1}, units{memory, p.k}, residue{memory, p.n}, offsets{memory, p.k};
  BasicColumns<T> basic{memory, p.has(kByRows) ? p.m : p.n, n, p.k, p.has(kBesideLargest)};

  constexpr LstsqInAnyUnits(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {p.m < p.n ? a.transposed() : a, corner(b, p.m, p.k), corner(b, p.n, p.k), rank};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const bool by_rows = p.has(kByRows), flipped = p.m == p.n && by_rows;
    const bool is_mixed = basic.cols > n;
    const Matrix<T> x = corner(b, p.n, p.k);
    const Mask<R> finite = prepare_system(team, a, corner(b, p.m, p.k), units, flipped);
    assign(team, kept_a, [&](int i, int j) { return a(i, j); });
    assign(team, corner(kept_b, p.m, p.k), [&](int i, int j) { return b(i, j); });

    qr_factor(team, a, tau);
    const Mask<R> doubtful = !has_full_rank(team, is_mixed);
    const bool has_residue = !by_rows && !basic.beside_largest && find_residues(team);
    if (p.m < p.n || flipped) {
      solve_lower(team, corner(a, n, n).transposed(), corner(b, n, p.k), Diagonal::kStored);
      multiply_by_conjugate_q(team, a, tau, b);
    } else {
      multiply_by_adjoint_q(team, a, tau, b);
      solve_upper(team, corner(a, n, n), x, Diagonal::kStored);
    }

    R count = n;
    if (any(doubtful)) {
      // On a copy: once this object's address has escaped, Clang no longer knows its sizes.
      count = select(doubtful,
                     BasicColumns<T>(basic).solve(team, is_mixed ? kept_a.transposed() : kept_a,
                                                  corner(a, basic.cols, n), kept_b, by_rows),
                     count);
      assign(team, x, [&](int i, int j) { return select(doubtful, kept_b(i, j), x(i, j)); });
    }
    if (has_residue) {
      assign(team, x, [&](int i, int j) {
        const auto is_noise = residue[i] > R(0) && residue[i] * modulus(x(i, j)) < offsets[j];
        return select(is_noise, zero<T>(), x(i, j));
      });
    }
    assign(team, x, [&](int i, int j) { return x(i, j) * units[j]; });
    assign(team, rank.as_column(), [&](int, int) { return count; });
    return info_of(finite, R(0));
  }

  // Centring leaves a constant feature as a constant column far below the others, and so is an
  // intercept in small units. Only B can tell them apart: if it is centred too, the column fits
  // nothing but rounding, and gets no coefficient. This sets `residue` to the size of each such
  // column and `offsets` to that rounding, or to 0.
  template <class Team>
  TLE_FN bool find_residues(Team team) const {
    if (p.m < 2 || p.n < 2) return false;
    const Matrix<T> given = p.m < p.n ? kept_a.transposed() : kept_a;
    const R largest = largest_entry(team, corner(a, n, n).transposed(), Part::kLower);
    const R limit = largest * R(m * Limits<R>::ulp) / sqrt(R(p.m));
    const auto is_faint = [&](int j) {
      return abs1(given(0, j)) < limit && is_zero(given(1, j) - given(0, j));
    };
    Mask<R> found = R(0) > R(0);
    TLE_UNROLL for (int j = 0; j < p.n; ++j) found =
        found || (is_faint(j) && !is_zero(given(0, j)));
    if (!any(found)) return false;
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      Mask<R> is_residue = is_faint(j);
      TLE_UNROLL for (int i = 2; i < p.m; ++i) is_residue =
          is_residue && is_zero(given(i, j) - given(0, j));
      residue[j] = select(is_residue, modulus(given(0, j)), R(0));
    }
    TLE_UNROLL for (int j : team.share(0, p.k)) {
      const Vector<T> side = corner(kept_b, p.m, p.k).col(j);
      T sum = zero<T>();
      TLE_UNROLL for (int i = 0; i < p.m; ++i) sum = sum + side[i];
      const R rounding =
          largest_entry(Solo(), side.as_column()) * R(kCentringUlps * Limits<R>::ulp);
      offsets[j] = select(modulus(sum) <= rounding * R(p.m), rounding, R(0));
    }
    team.sync();
    return true;
  }

  // Whether the inverse of R, with its columns scaled, is too small for rounding to hide a
  // dependence. That of a plain sum grows with the number of rows.
  template <class Team>
  TLE_FN Mask<R> has_full_rank(Team team, bool is_mixed) const {
    using S = Scalar<R>;
    const Matrix<T> lower = corner(a, n, n).transposed(), x = corner(basic.z, n, n);
    R common = 0;
    if (basic.beside_largest) common = largest_entry(team, lower, Part::kLower) * R(n);
    share_in_blocks<T>(team, n, [&](int j, auto width) {
      const Matrix<T> block = x.from(j, j).first_cols(width);
      assign(Solo(), block, [](int, int) { return zero<T>(); });
      TLE_UNROLL for (int c = 0; c < width; ++c) {
        R length = 0;
        TLE_UNROLL for (int i = 0; i <= j + c; ++i) length = length + abs1(a(i, j + c));
        block(c, c) = T(max(length, common));
      }
      solve_lower(Solo(), lower.from(j, j), block, Diagonal::kStored);
      TLE_UNROLL for (int c = 0; c < width; ++c) {
        basic.keys[j + c] = real(dot(block.col(c), block.col(c)));
      }
    });
    team.sync();
    R sum = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) sum = sum + basic.keys[j];
    team.sync();
    const S limit = 1 / (2 * (m + dependent_ulps<S>(n)) * Limits<R>::ulp);
    return sum < R(abs2(is_mixed ? min(limit, S(kMostMixing)) : limit));
  }
};

}  // namespace tle
