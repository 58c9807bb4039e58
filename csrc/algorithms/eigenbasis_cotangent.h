// The steps that the backward passes of eigh and generalized_eigh take on x = V^H g.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/ties.h"

namespace tle {

// Clears the entries of x that turn tied vectors; `ties` must be measured. Returns 1 where there
// was such a tie; a failed matrix, whose vectors are zero, has none.
template <class Team, class T, class R>
TLE_FN R clear_tied_turns(Team team, const Ties<R>& ties, Vector<R> values, R bound, Matrix<T> v,
                          Matrix<T> g, Matrix<T> x) {
  R found = 0;
  TLE_UNROLL for (int i : team.share(0, values.size)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) {
      const R gap = abs(values[i] - values[j]);
      if (!any(gap <= bound)) continue;
      const R terms = size_of_terms(v.col(i), g.col(j)) + size_of_terms(v.col(j), g.col(i));
      const auto drop = ties.dropped(i, j, gap, bound, abs1(x(i, j) - conj(x(j, i))), terms);
      x(i, j) = select(drop, zero<T>(), x(i, j));
      x(j, i) = select(drop, zero<T>(), x(j, i));
      found = select(drop && ties.doubtful(i, j, gap, bound), R(1), found);
    }
  }
  found = team.largest(found);
  return select(largest_entry(team, v) > R(0), found, R(0));
}

// x <- its skew-Hermitian part over the gaps, with the values' cotangents on the diagonal.
template <class Team, class T, class R>
TLE_FN void divide_turns_by_gaps(Team team, Vector<R> values, Vector<R> g_values, Matrix<T> x) {
  TLE_UNROLL for (int i : team.share(0, values.size)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) {
      x(i, j) = over_gap((x(i, j) - conj(x(j, i))) * R(0.5), values[j] - values[i]);
      x(j, i) = conj(x(i, j));
    }
    x(i, i) = T(g_values[i]);
  }
  team.sync();
}

}  // namespace tle
