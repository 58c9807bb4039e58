// algorithms/lu.h and algorithms/substitution.h for a team that has a member for each row. The
// arithmetic and the choice of pivots are the same.
#pragma once

#include "algorithms/lu.h"
#include "cuda/lockstep.h"

namespace tle {

TLE_OP int count_ones(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

TLE_OP int highest_one(unsigned bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(bits);
#else
  return 31 - __builtin_clz(bits);
#endif
}

struct PivotRow {
  int member, position;
};

// The candidate with the largest entry, and of equals the one in the first position.
template <class Team, class R>
TLE_FN PivotRow find_pivot(Team team, bool candidate, R size, int position) {
  using Bits = typename Limits<R>::Int;
  // Integers order NaN too, so that there is always a pivot.
  const Bits key = candidate ? to_bits(size) & std::numeric_limits<Bits>::max() : -1;
  const Bits best = team.reduce(key, [](Bits x, Bits y) { return x > y ? x : y; });
  const unsigned winners = team.warp.ballot(key == best);
  if (count_ones(winners) == kWarp / Team::size) {  // no team of the warp has a tie
    const int member = highest_one(team.own_bits(winners));
    return {member, team.from(member, position)};
  }
  const unsigned first = team.reduce(key == best ? unsigned(position * kWarp + team.rank) : ~0u,
                                     [](unsigned x, unsigned y) { return x < y ? x : y; });
  return {int(first % kWarp), int(first / kWarp)};
}

// A square matrix's rows stay in their members' registers, and only their positions are
// exchanged. Each step shifts the rows by one entry, so the pivot column is always the first and
// the loop needs no unrolling.
template <class Warp, int N, class T>
TLE_FN void lu_factor(Lockstep<Warp, N> team, Matrix<T> a, Vector<Real<T>> swaps) {
  if (a.rows != a.cols) return eliminate(team, a, swaps, 0, a.cols);
  const bool has_row = team.rank < a.rows;
  auto row = Line<T, N>::row_of(a, team.rank);
  int position = team.rank, partner = 0;
  TLE_ROLLED for (int k = 0; k < a.cols; ++k) {
    const PivotRow pivot = find_pivot(team, has_row && position >= k, abs1(row[0]), position);
    if (team.rank == k) partner = pivot.position;
    position = team.rank == pivot.member ? k : position == k ? pivot.position : position;

    const bool below = position > k;
    const T quotient = row[0] / Divisor<T>(nonzero(team.from(pivot.member, row[0])));
    const T multiplier = below ? quotient : zero<T>();
    if (has_row) a(team.rank, k) = below ? quotient : row[0];
    TLE_UNROLL for (int j = 1; j < N; ++j) {
      if (j % 4 == 0 && k + j >= a.cols) break;
      row[j - 1] = row[j] - rounded_product(multiplier, team.from(pivot.member, row[j]));
    }
  }
  row = Line<T, N>::row_of(a, team.rank);
  team.sync();
  row.store_as_row(a, position);
  if (has_row) swaps[team.rank] = Real<T>(partner);
  team.sync();
}

template <class Warp, int N, class T>
TLE_FN void solve_lower(Lockstep<Warp, N> team, Matrix<T> l, Matrix<T> b, Diagonal diagonal) {
  const int n = l.rows, i = team.rank < n ? team.rank : n - 1;
  // A column costs about 12 n instructions when the rows are shared out, and all together cost
  // 2 n^2 when the columns are.
  if (6 * b.cols > n) return solve_lower<Lockstep<Warp, N>, T>(team, l, b, diagonal);
  TLE_ROLLED for (int j = 0; j < b.cols; ++j) {
    T x = b(i, j);
    const Divisor<T> pivot(diagonal == Diagonal::kStored ? l(i, i) : one<T>());
    const auto solved = [&] { return diagonal == Diagonal::kStored ? x / pivot : x; };
    for (int k = 0; k < n - 1; ++k) {
      const T next = minus_product(x, l(i, k), team.from(k, solved()));
      x = k < i ? next : x;
    }
    team.sync();
    if (team.rank < n) b(i, j) = solved();
  }
  team.sync();
}

// Each member follows the exchanges to find where its own row goes.
template <class Warp, int N, class T>
TLE_FN void permute_rows(Lockstep<Warp, N> team, Matrix<T> a, Vector<Real<T>> swaps) {
  const int own = team.rank < swaps.size ? int(swaps[team.rank]) : 0;
  int position = team.rank;
  for (int k = 0; k < swaps.size; ++k) {
    const int partner = team.from(k, own);
    position = position == k ? partner : position == partner ? k : position;
  }
  const bool has_row = team.rank < a.rows;
  TLE_ROLLED for (int j = 0; j < a.cols; ++j) {
    const T x = has_row ? a(team.rank, j) : zero<T>();
    team.sync();
    if (has_row) a(position, j) = x;
  }
  team.sync();
}

template <class Warp, int N, class T>
TLE_FN void lu_invert(Lockstep<Warp, N> team, Matrix<T> lu, Vector<Real<T>> swaps, Matrix<T> x) {
  set_identity(team, x);
  substitute_by_rows(team, lu.transposed(), x.transposed(), Diagonal::kStored);
  substitute_by_rows(team, lu.transposed().reversed(), x.transposed().upside_down(),
                     Diagonal::kUnit);
  unpermute_rows(team, x.transposed(), swaps);
}

// Each member tests its own pivot.
template <class Warp, int N, class T>
TLE_FN Real<T> lu_solve(Lockstep<Warp, N> team, Matrix<T> a, Vector<Real<T>> swaps, Matrix<T> b) {
  const bool finite = is_finite(largest_entry(team, a));
  lu_factor(team, a, swaps);
  lu_substitute(team, a, swaps, b);
  const bool singular = team.rank < a.rows && is_zero(a(team.rank, team.rank));
  const unsigned zeros = team.own_bits(team.warp.ballot(singular));
  team.sync();
  return info_of(finite, Real<T>(zeros ? count_ones(zeros ^ (zeros - 1)) : 0));
}

}  // namespace tle
