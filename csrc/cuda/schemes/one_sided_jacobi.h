// The one-sided Jacobi method of Hestenes for a real matrix, with n / 2 rotations at a time (Golub
// and Van Loan, Matrix Computations, section 8.6.4). A member holds a column of the matrix and one
// of the right vectors, and the members meet as in a round-robin tournament.
#pragma once

#include "algorithms/grading.h"
#include "algorithms/householder.h"
#include "algorithms/one_sided_jacobi.h"
#include "cuda/schemes/sorting.h"

namespace tle {

// A player's opponent in a round, or the player itself if it has none. The first `rounds` players,
// an odd number, sit in a circle, and one more may sit in its middle.
TLE_OP int opponent(int player, int players, int round, int rounds) {
  int other = 2 * round - player;
  other += other < 0 ? rounds : other >= rounds ? -rounds : 0;
  other = player == rounds ? round : player == round ? rounds : other;
  return player < players && other < players ? other : player;
}

template <class Team, class R>
struct RoundRobinJacobi {
  static constexpr int N = Team::size;
  Team team;
  R floor;  // a column whose squared length is no greater is left alone
  Line<R, N> column, right;

  TLE_FN R squared_length() {
    R sum = 0;
    TLE_UNROLL for (int i = 0; i < N; ++i) sum += column[i] * column[i];
    return sum;
  }

  // The noise_floor of the team's matrix, which depends only on its largest and least entries.
  TLE_FN void find_floor() {
    R largest = 0, least = Limits<R>::max;
    TLE_UNROLL for (int i = 0; i < N; ++i) {
      largest = max(largest, abs(column[i]));
      if (column[i] != 0) least = min(least, abs(column[i]));
    }
    largest = team.largest(largest);
    R extremes[] = {largest, min(largest, team.reduce(least, [](R x, R y) { return min(x, y); }))};
    floor = noise_floor(Matrix<R>(extremes, 0, 1, 2, 2, 1));
  }

  // Returns whether the iteration did not converge.
  TLE_FN bool orthogonalize(int m, int n, bool vectors, int sweeps) {
    // The squared cosine that rounding in an inner product can cause.
    const R tolerance = Limits<R>::ulp * Limits<R>::ulp * R(m + 1);
    const int rounds = (n - 1) | 1;
    R own = squared_length();
    int quiet = 0, last_turn = -1;
    TLE_ROLLED for (int step = 0, round = 0; quiet < rounds && step < (sweeps + 1) * rounds;
                    ++step) {
      const int partner = opponent(team.rank, n, round, rounds);
      round = round + 1 == rounds ? 0 : round + 1;
      Line<R, N> other = team.from(partner, column);
      const R theirs = team.from(partner, own);
      // Both members get the same bits from here on, so they turn by one angle.
      R inner = 0;
      TLE_UNROLL for (int i = 0; i < N; ++i) inner += column[i] * other[i];
      // These are squares already, so they are scaled before they are multiplied.
      const R shorter = min(own, theirs), longer = max(own, theirs), down = Scale<R>(longer).down;
      const bool coupled = partner != team.rank && shorter > floor &&
                           inner * down * inner > tolerance * shorter * (longer * down);
      if (!team.anywhere(coupled)) {
        ++quiet;
        continue;
      }
      quiet = 0;
      if (coupled) last_turn = step;

      const bool leads = team.rank < partner;
      const R gap = leads ? theirs - own : own - theirs;
      const JacobiRotation<R> g(gap * R(0.5) * down, inner * down, coupled);
      const R s = leads ? g.s : -g.s;
      TLE_UNROLL for (int i = 0; i < N; ++i) column[i] = g.c * column[i] + s * other[i];
      own = squared_length();
      if (!vectors) continue;
      other = team.from(partner, right);
      TLE_UNROLL for (int i = 0; i < N; ++i) right[i] = g.c * right[i] + s * other[i];
    }
    return team.in_team(last_turn >= sweeps * rounds);
  }

  // Gives the column unit length, unless it is zero, and returns the length that it had.
  TLE_FN R normalize() {
    R largest = 0;
    TLE_UNROLL for (int i = 0; i < N; ++i) largest = max(largest, abs(column[i]));
    const Scale<R> scale(largest);
    TLE_UNROLL for (int i = 0; i < N; ++i) column[i] *= scale.down;
    const R length = sqrt(squared_length()), inverse = 1 / nonzero(length);
    // Adding zero clears the signs of zeros, which depend on the other teams.
    TLE_UNROLL for (int i = 0; i < N; ++i) column[i] = column[i] * inverse + R(0);
    return length * scale.up;
  }

  // The rotations leave unit columns orthogonal to an ulp, which in the large rows of a graded
  // matrix can be all that a short column has there. Second derivatives read those components, so
  // a step of Gram and Schmidt removes what the far longer columns have left in them.
  TLE_FN void purify(int n, R length, bool has_direction) {
    const R far_longer = length * R(kMildSpread<R>), longest = team.largest(length);
    if (!team.anywhere(has_direction && longest > far_longer)) return;
    TLE_ROLLED for (int member = 0; member < n; ++member) {
      Line<R, N> other = team.from(member, column);
      const R theirs = team.from(member, length);
      R inner = 0;
      TLE_UNROLL for (int i = 0; i < N; ++i) inner += column[i] * other[i];
      if (!has_direction || !(theirs > far_longer)) continue;
      TLE_UNROLL for (int i = 0; i < N; ++i) column[i] -= inner * other[i];
    }
  }
};

// a = u diag(s) w^T with s descending, for a tall matrix whose norm is moderate
// (algorithms/prepare.h). Returns whether the iteration did not converge.
template <class Warp, int N, class R>
TLE_FN bool svd_in_registers(Lockstep<Warp, N> team, Matrix<R> a, Matrix<R> u, Vector<R> s,
                             Matrix<R> w, Vector<R> tau, bool vectors, int sweeps) {
  const int n = a.cols, own = team.rank;
  RoundRobinJacobi<Lockstep<Warp, N>, R> jacobi{team, R(0), Line<R, N>::row_of(a.transposed(), own),
                                                Line<R, N>::unit(own)};
  team.sync();
  jacobi.find_floor();
  const bool open = jacobi.orthogonalize(a.rows, n, vectors, sweeps);

  const bool negligible = own < n && jacobi.squared_length() <= jacobi.floor;
  const R length = jacobi.normalize();
  const int position = sorted_position(team, n, -length);
  if (own < n) s[position] = length;
  if (vectors) {
    jacobi.purify(n, length, own < n && !negligible);
    // A QR factorization supplies the columns that have no direction of their own.
    if (u.cols > n || team.anywhere(negligible)) {
      jacobi.column.store_as_row(a.transposed(), position);
      team.sync();
      qr_factor(team, a, tau);
      form_q(team, a, tau, 0, u);
      if (negligible && a(position, position) < 0) {
        TLE_ROLLED for (int i = 0; i < u.rows; ++i) u(i, position) = -u(i, position);
      }
    }
    if (own < n && !negligible) jacobi.column.store_as_row(u.transposed(), position);
    jacobi.right.store_as_row(w.transposed(), position);
  }
  team.sync();
  return open;
}

}  // namespace tle
