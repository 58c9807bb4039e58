// The part of a matrix that a QR iteration still has to work on.
#pragma once

#include "core/scaling.h"

namespace tle {

// Each lane's last unreduced diagonal block, rows lo to hi. Lanes deflate at their own pace: a
// sweep runs over [first, last), which covers them all, and is the identity outside a lane's block.
template <class R>
struct Window {
  R lo = 0, hi = 0;  // both 0 in a lane that has converged
  int first = 0, last = 0;

  // coupled(k) says whether rows k and k + 1 are; blocks of `solved` rows or fewer need no sweep.
  template <class Coupled>
  TLE_FN Window(int n, int solved, Coupled coupled) {
    R start = 0;
    TLE_UNROLL for (int k = 1; k < n; ++k) {
      start = select(coupled(k - 1), start, R(k));
      const auto unsolved = start <= R(k - solved);
      lo = select(unsolved, start, lo);
      hi = select(unsolved, R(k), hi);
    }
    last = int(lane_max(hi));
    first = n - int(lane_max(select(open(), R(n) - lo, R(0))));
  }

  TLE_OP Mask<R> open() const { return hi > R(0); }
  TLE_OP Mask<R> starts_at(int k) const { return lo == R(k) && open(); }
  TLE_OP Mask<R> rotates(int k) const { return lo <= R(k) && R(k) < hi; }
};

// The symmetric iterations take about two sweeps for each value.
constexpr int max_sweeps(int n) { return 30 * n; }

// An off-diagonal entry this small, in a matrix of norm near 1, is dropped whatever its neighbours
// are. At first that keeps the small values of a graded matrix accurate. One that is still not done
// after 4 n sweeps gets the looser bound, which is enough for backward stability.
template <class R>
TLE_OP R deflation_floor(int n, int sweep) {
  constexpr Scalar<R> ulp = Limits<R>::ulp;
  return R(sweep < 4 * n ? ulp * ulp : ulp / 2);
}

}  // namespace tle
