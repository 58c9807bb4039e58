// The entries of near pairs in the gradient of one function V f(L) V^-1, from eig's tap.
//
// torch_linalg_ext/_formulas/taps.py says what that is. With G the function's cotangent in the
// vectors' basis, and conjugates left out, y(i, j) = f[i] G[i, j] and g[i] = f'[i] G[i, i]. So the
// wanted entry f' G[i, j] is y(i, j) over the `reach` y(i, i) / g[i] = f[i] / f'[i]. From one value
// to a near one the reach changes by their gap, or else by a negligible share. That checks that the
// loss is of this kind.
#pragma once

#include "algorithms/near_pairs.h"

namespace tle {

template <class T>
struct Tap {
  using R = Real<T>;
  Matrix<T> y;
  Matrix<R> overlaps;  // |V^H| |V^-H|, whose diagonal holds the values' condition numbers
  Vector<T> reach;
  Vector<R> blur, vouched;  // the share of a reach that may be rounding; 1 if it has been checked

  constexpr Tap(Workspace<R>& memory, int n)
      : y(memory, n, n),
        overlaps(memory, n, n),
        reach(memory, n),
        blur(memory, n),
        vouched(memory, n) {}

  template <class Team>
  TLE_FN void measure(Team team, Vector<T> g) const {
    TLE_UNROLL for (int i : team.share(0, y.rows)) {
      R largest = 0;
      TLE_UNROLL for (int j = 0; j < y.cols; ++j) largest = max(largest, peak(y(i, j)));
      reach[i] = y(i, i) / Divisor<T>(g[i]);
      blur[i] = R(4 * Limits<R>::ulp) * (largest / peak(y(i, i)));
    }
    team.sync();
  }

  TLE_OP T entry(int i, int j) const { return y(i, j) / Divisor<T>(reach[i]); }

  // The size of the terms that had cancelled in x(i, j) before it reached us. Its error was
  // measured as a quarter of an ulp of that, and under two in 99 cases of 100. The diagonal counts
  // too, since an entry may be small by chance.
  TLE_FN R cancelled(int i, int j) const {
    R own = 0, diagonal = 0;
    TLE_UNROLL for (int k = 0; k < y.rows; ++k) {
      const R in_j = modulus(y(k, j));
      own = own + overlaps(i, k) * in_j;
      diagonal = diagonal + overlaps(i, k) * modulus(y(k, i)) + overlaps(j, k) * in_j;
    }
    return own + diagonal * R(1. / 8);
  }
};

template <class T>
struct TappedPair {
  using R = Real<T>;
  T entry;
  Mask<R> fits, vouches;
  Mask<R> replaces;  // whether the torque confirms the entry, but is too rough to serve itself

  // `pair` is a GeneralPair.
  template <class Pair>
  TLE_FN TappedPair(Turns<T, T> turns, Tap<T> tap, const Pair& pair, GradientScales<R> scales,
                    int i, int j)
      : entry(tap.entry(i, j)) {
    const R ulp = Limits<R>::ulp, tolerated = kToleratedError, blur = tap.blur[i] + tap.blur[j];
    const R condition = tap.overlaps(i, i) * tap.overlaps(j, j);
    const auto is_sharp = pair.near && max(blur, R(4) * ulp * condition) < tolerated;

    const T rise = conj(turns.values[j] - turns.values[i]);
    const R least = min(modulus(tap.reach[i]), modulus(tap.reach[j]));
    const R most = max(modulus(tap.reach[i]), modulus(tap.reach[j]));
    const R change = max(pair.change(scales), (pair.gap + ulp * pair.larger) / least);
    const R allowed = (slack_for(change) + blur) * least + R(kFitUlps) * ulp * most +
                      (blur + pair.change(scales)) * pair.gap;

    // A loss that also uses the vectors in another way shows in the torque. The more digits that
    // has, the less it may miss.
    const R expected = modulus(entry) * pair.gap, miss = modulus(turns.x(i, j) - entry * rise);
    const R rounding =
        ulp * (pair.size * R(0.25) + pair.cancelled + R(0.5) * pair.larger * modulus(entry));
    const auto has_digits = R(4) * rounding < expected;
    const R margin = select(has_digits, R(1.5), R(4));
    fits = is_sharp && miss <= tolerated * expected + margin * rounding &&
           modulus(tap.reach[j] - tap.reach[i] - rise) < allowed;
    const auto is_confirmed = is_sharp && has_digits && miss < R(2) * tolerated * expected;
    replaces = is_confirmed && !pair.divides(scales);

    // Equal cotangents may be those of a sum beside a projector, which has no torque.
    const auto has_torque =
        R(4) * miss < expected && expected > R(4) * ulp * (pair.size + modulus(tap.y(i, j)));
    // Opposite ones fit any number of functions. Then G must have no room for two.
    const T other = tap.entry(j, i);
    const R unit = max(peak(entry), peak(other));
    const T determinant = (entry / unit) * (other / unit) - (pair.g_i / unit) * (pair.g_j / unit);
    const auto is_checked = modulus(pair.g_i + pair.g_j) > R(16) * root_ulp<R>() * pair.pull ||
                            peak(determinant) < R(0.5) * tolerated || is_confirmed;
    vouches = fits && (!pair.is_even(scales) || has_torque) && is_checked;
  }

  // The entry, if the rule without a tap gives `turn`.
  template <class Pair>
  TLE_FN T settled(Tap<T> tap, const Pair& pair, GradientScales<R> scales, int i, int j,
                   T turn) const {
    // Beside a function's entries, one that is held at zero would be wrong. So may one be that fits
    // a function which nothing vouches for, or whose sides cancel though only one value has a pull.
    const auto is_function = max(tap.vouched[i], tap.vouched[j]) > R(0);
    const auto is_lopsided = min(peak(pair.g_i), peak(pair.g_j)) == R(0) && pair.pull > R(0);
    const auto is_doubtful = (fits && modulus(entry) > R(kToleratedError) * scales.strongest) ||
                             (is_lopsided && R(4) * pair.torque < modulus(tap.y(i, j)));
    const auto is_lost =
        (is_function || is_doubtful) && is_zero(turn) && (pair.tied || pair.is_close);
    return select((is_function && fits) || replaces, entry,
                  select(is_lost, T(R(Limits<R>::nan)), turn));
  }
};

}  // namespace tle
