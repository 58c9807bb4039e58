// What the QR iterations share: the part of a matrix that is left to work on, and when it splits.
#pragma once

#include "algorithms/householder.h"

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

  // The same sweep, in which only the chosen lanes move.
  TLE_OP Window only(Mask<R> chosen) const {
    Window part = *this;
    part.lo = select(chosen, lo, R(0)), part.hi = select(chosen, hi, R(0));
    return part;
  }

  TLE_OP Mask<R> open() const { return hi > R(0); }
  TLE_OP Mask<R> starts_at(int k) const { return lo == R(k) && open(); }
  TLE_OP Mask<R> rotates(int k) const { return lo <= R(k) && R(k) < hi; }
};

// Where q is the identity, form_q with a shift of 1. Where every reflector is, q stays as it is.
template <class Team, class T>
TLE_FN void accumulate_reflectors(Team team, Matrix<T> stored, Vector<T> tau, Matrix<T> q) {
  TLE_UNROLL for (int k = tau.size - (is_complex<T> ? 2 : 3); k >= 0; --k) {
    reflect(team, stored.col(k).from(k + 1), tau[k], q.from(k + 1, k + 1));
  }
}

// The symmetric iterations take about two sweeps for each value.
constexpr int max_sweeps(int n) { return 30 * n; }

// When the symmetric iterations drop an off-diagonal entry of a matrix of the given norm. At first
// the bounds are tight, which spares small values. After 4 n sweeps the floor rises to what
// backward stability needs, and the relative bound starts to grow: in a cluster a few ulps wide,
// the shift's own rounding can stop all progress.
template <class R>
struct Deflation {
  bool patient;
  R relative, floor;

  TLE_OP Deflation(int n, int sweep, Scalar<R> ulps, R norm) : patient(sweep <= 4 * n) {
    constexpr Scalar<R> ulp = Limits<R>::ulp;
    relative = R(ulp * ulps * (patient ? 1 : 2 * (sweep / n - 3)));
    floor = R(patient ? ulp * ulp : ulp / 2) * norm;
  }

  // While there is patience, nothing is negligible in these lanes.
  TLE_OP void spare(Mask<R> lanes) {
    if (patient) relative = select(lanes, R(0), relative), floor = select(lanes, R(0), floor);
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
