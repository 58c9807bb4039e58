// The part of a matrix that a QR iteration still has to work on.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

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

// When the symmetric iterations drop an off-diagonal entry of a matrix whose norm is near 1.
// At first the bounds are tight, which keeps the small values of a graded matrix accurate. After 4
// n sweeps the floor rises to what backward stability needs, and the relative bound starts to grow:
// in a cluster a few ulps wide, the shift's own rounding can stop all progress.
template <class R>
struct Deflation {
  R relative, floor;

  TLE_OP Deflation(int n, int sweep, Scalar<R> ulps) {
    constexpr Scalar<R> ulp = Limits<R>::ulp;
    const bool patient = sweep <= 4 * n;
    relative = R(ulp * ulps * (patient ? 1 : 2 * (sweep / n - 3)));
    floor = R(patient ? ulp * ulp : ulp / 2);
  }

  // Zeroes the negligible entries of e, each of which couples two neighbours in d.
  template <class Team>
  TLE_FN void apply(Team team, Vector<R> d, Vector<R> e) const {
    for (int k : team.share(0, d.size - 1)) {
      e[k] = select(abs(e[k]) <= relative * (abs(d[k]) + abs(d[k + 1])) + floor, R(0), e[k]);
    }
    team.sync();
  }
};

}  // namespace tle
