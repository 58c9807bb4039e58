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
  Vector<T> reach;
  Vector<R> blur, vouched;  // the share of a reach that may be rounding; 1 if it has been checked

  constexpr Tap(Workspace<R>& memory, int n)
      : y(memory, n, n), reach(memory, n), blur(memory, n), vouched(memory, n) {}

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
};

template <class T>
struct TappedPair {
  using R = Real<T>;
  T entry;
  Mask<R> fits, vouches;

  // `pair` is a GeneralPair, and `largest` is y's largest entry.
  template <class Pair>
  TLE_FN TappedPair(Turns<T, T> turns, Tap<T> tap, const Pair& pair, GradientScales<R> scales,
                    R largest, int i, int j)
      : entry(tap.entry(i, j)) {
    const R ulp = Limits<R>::ulp, blur = tap.blur[i] + tap.blur[j];
    const T rise = conj(turns.values[j] - turns.values[i]);
    const R allowed =
        (slack_for(pair.change(scales)) + blur) * min(modulus(tap.reach[i]), modulus(tap.reach[j]));
    const R drift = modulus(tap.reach[j] - tap.reach[i] - rise);
    const R rounding = ulp * max(modulus(tap.reach[i]), modulus(tap.reach[j])) * R(kFitUlps);
    const R curved = (blur + pair.change(scales)) * pair.gap;
    fits = pair.near && blur < R(kToleratedError) && drift < allowed + rounding + curved;

    // A loss that also uses the vectors in another way shows in the torque.
    const R expected = modulus(entry) * pair.gap, miss = modulus(turns.x(i, j) - entry * rise);
    const R noise = R(kFitUlps * ulp) * (pair.size + largest) + R(16) * pair.seen +
                    R(4 * ulp) * pair.larger * modulus(entry);
    fits = fits && miss <= noise + expected * R(kToleratedError);

    // Equal cotangents may be those of a sum beside a projector, which has no torque.
    const auto has_torque =
        R(4) * miss < expected && expected > R(4 * ulp) * (pair.size + modulus(tap.y(i, j)));
    // Opposite ones fit any number of functions. Then G must have no room for two, or the torque
    // must agree closely.
    const T other = tap.entry(j, i);
    const R unit = max(peak(entry), peak(other));
    const T determinant = (entry / unit) * (other / unit) - (pair.g_i / unit) * (pair.g_j / unit);
    const auto is_checked = modulus(pair.g_i + pair.g_j) > R(16) * root_ulp<R>() * pair.pull ||
                            peak(determinant) < R(kToleratedError / 2) ||
                            (has_torque && miss < expected * R(kToleratedError));
    vouches = fits && (!pair.is_even(scales) || has_torque) && is_checked;
  }
};

}  // namespace tle
