// Which gaps between eigenvalues or singular values are only rounding.
// torch_linalg_ext/_formulas/ties.py is the same rule, and gives the reasons for it.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

namespace tle {

inline constexpr int kNoiseUlps = 4;  // of `size_of_terms`: a bound on the rounding of x^H y
inline constexpr int kCloseUlps = 64;

template <class R>
TLE_OP R root_ulp() {
  return R(Scalar<R>(sizeof(Scalar<R>) == 4 ? 0x1.6a09e6p-12 : 0x1p-26));
}

// The share of the largest modulus beyond which no gap is rounding.
template <class R>
TLE_OP R tie_ratio(int n) {
  return R(8 * Limits<R>::ulp * sqrt(Scalar<R>(n)));
}

template <class T>
TLE_FN Real<T> largest_modulus(Vector<T> values) {
  Real<T> largest = 0;
  TLE_UNROLL for (int i = 0; i < values.size; ++i) largest = max(largest, modulus(values[i]));
  return largest;
}

template <class T>
TLE_FN Real<T> tie_tolerance(Vector<T> values) {
  return largest_modulus(values) * tie_ratio<Real<T>>(values.size);
}

// Whether two neighbours among sorted values are within `bound`.
template <class R>
TLE_FN Mask<R> has_close_neighbours(Vector<R> values, R bound) {
  Mask<R> close = R(0) > R(0);
  TLE_UNROLL for (int i = 1; i < values.size; ++i) {
    close = close || abs(values[i] - values[i - 1]) <= bound;
  }
  return close;
}

// |x|^T |y|, to which the rounding of x^H y is proportional, with more margin for a sparse x. That
// has this `length`.
template <class T>
TLE_FN Real<T> size_of_terms(Vector<T> x, Vector<T> y, Real<T> length = 1) {
  using R = Real<T>;
  R sum = 0, spread = 0;
  TLE_UNROLL for (int i = 0; i < x.size; ++i) {
    sum = sum + abs1(x[i]) * abs1(y[i]);
    spread = spread + abs1(x[i]);
  }
  return sum * (R(1) + R(8) * length / spread);
}

// x / gap, and zero for a zero x whatever the gap is.
template <class T, class Gap>
TLE_OP T over_gap(T x, Gap gap) {
  return select(is_zero(x), zero<T>(), x / Divisor<Gap>(gap));
}

// The rounding in each of n values. It is measured only where some gap is small: none beyond
// `tie_tolerance`, the `bound` below, can be a tie.
template <class R>
struct Ties {
  Workspace<R>& memory;
  int n, length;  // of the longest vectors
  Vector<R> level{memory, n}, tolerance{memory, n}, weights{memory, length};

  constexpr Ties(Workspace<R>& memory, int n, int length) : memory(memory), n(n), length(length) {}

  // share(k, i) is the part of vector i that lies in coordinate k.
  template <class Team, class T, class Share>
  TLE_FN void measure(Team team, Vector<T> values, Share share) const {
    start(team, values);
    lower_levels(team, values, length, share);
    finish(team, values);
  }

  // For singular values, with the vectors of either side as columns.
  template <class Team, class T>
  TLE_FN void measure(Team team, Vector<R> values, Matrix<T> u, Matrix<T> v) const {
    start(team, values);
    lower_levels(team, values, u.rows, [&](int k, int i) { return abs2(u(k, i)); });
    lower_levels(team, values, v.rows, [&](int k, int i) { return abs2(v(k, i)); });
    finish(team, values);
  }

  TLE_OP Mask<R> tied(int i, int j, R gap) const { return gap <= max(tolerance[i], tolerance[j]); }

  TLE_OP Mask<R> doubtful(int i, int j, R gap, R bound) const {
    return gap <= min(bound, max(tolerance[i], tolerance[j]) * R(n));
  }

  TLE_OP static Mask<R> is_noise(R torque, R terms) {
    return torque < R(kNoiseUlps * Limits<R>::ulp) * terms;
  }

  // Whether a backward pass drops torque / gap. `terms` is the size of what was summed to the
  // torque.
  TLE_OP Mask<R> dropped(int i, int j, R gap, R bound, R torque, R terms) const {
    return tied(i, j, gap) || (gap <= bound && is_noise(torque, terms));
  }

 private:
  template <class Team, class T>
  TLE_FN void start(Team team, Vector<T> values) const {
    const R largest = largest_modulus(values);
    assign(team, level.as_column(), [&](int, int) { return largest; });
  }

  template <class Team, class T, class Share>
  TLE_FN void lower_levels(Team team, Vector<T> values, int coordinates, Share share) const {
    TLE_UNROLL for (int k : team.share(0, coordinates)) {
      R sum = 0;
      TLE_UNROLL for (int i = 0; i < n; ++i) sum = sum + share(k, i) * modulus(values[i]);
      weights[k] = sum;
    }
    team.sync();
    assign(team, level.as_column(), [&](int i, int) {
      R sum = 0;
      TLE_UNROLL for (int k = 0; k < coordinates; ++k) sum = sum + share(k, i) * weights[k];
      return max(min(sum, level[i]), modulus(values[i]));
    });
  }

  template <class Team, class T>
  TLE_FN void finish(Team team, Vector<T> values) const {
    assign(team, tolerance.as_column(), [&](int i, int) {
      const R reach = level[i] * tie_ratio<R>(n);
      R members = 0;
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        members = members + select(modulus(values[j] - values[i]) <= reach, R(1), R(0));
      }
      return level[i] * (sqrt(members) * R(6 * Limits<R>::ulp));
    });
  }
};

}  // namespace tle
