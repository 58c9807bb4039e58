// The gradient in the basis of a general matrix's eigenvectors, at ties too.
//
// For a loss of V f(L) V^-1, x(i, j) is G[i, j] (f[j] - f[i]). Unlike a Hermitian matrix's, it
// holds nothing of G at a tie. There the gradient comes from the tap (tapped_turns.h), or else can
// only be recognised as unknown. The diagonal of x is that of V^H gV before the vectors' lengths
// and phases were taken out: for such a loss, rounding.
#pragma once

#include "algorithms/near_pairs.h"
#include "algorithms/tapped_turns.h"

namespace tle {

// Gaps between values whose vectors were stirred, once they are parted by up to 4 ulps.
inline constexpr int kSurelyStirredUlps = 8, kPerhapsStirredUlps = 17;

template <class T>
struct GeneralPair : NearPair<T> {
  using R = Real<T>;
  R torque, size, on, seen;  // `seen` is the rounding that the diagonal shows
  R cancelled;               // the tap's, or zero
  Mask<R> is_dense, is_close, is_noise;
  Mask<R> is_on_one_side;  // of the real axis: conjugate vectors are not stirred into each other

  // The level of a block that lies very far below the rest is overrated, so there only values that
  // agree in their own digits are tied.
  TLE_FN GeneralPair(Turns<T, T> turns, R largest, R cancelled, int i, int j)
      : NearPair<T>(turns, i, j),
        torque(modulus(turns.x(i, j))),
        size(turns.terms(i, j)),
        on(modulus(turns.x(i, i)) + modulus(turns.x(j, j))),
        seen(select(on < R(kFitUlps * Limits<R>::ulp) * size, on, R(0))),
        cancelled(cancelled),
        is_dense(turns.terms(i, i) + turns.terms(j, j) > size * R(1. / 16)),
        is_close(this->gap <= R(kCloseUlps * Limits<R>::ulp) * this->larger),
        is_noise(torque < size * R(kNoiseUlps * Limits<R>::ulp) + R(16) * seen),
        is_on_one_side(side_of(turns.values[i]) == side_of(turns.values[j])) {
    this->tied =
        this->tied && (is_close || this->gap > R(Limits<R>::ulp * Limits<R>::ulp) * largest);
  }

  static TLE_OP R side_of(T x) {
    return select(imag(x) > R(0), R(1), select(imag(x) < R(0), R(-1), R(0)));
  }

  // Whether the loss is symmetric in the two values, or does not use both.
  TLE_OP Mask<R> is_even(GradientScales<R> scales) const {
    const R slack = slack_for(this->change(scales)) * this->pull +
                    R(kFitUlps * Limits<R>::ulp) * scales.strongest;
    return modulus(this->g_i - this->g_j) <= slack || is_zero(this->g_i) || is_zero(this->g_j);
  }

  TLE_OP Mask<R> is_bare() const { return on == R(0) && this->pull == R(0) && this->gap > R(0); }

  TLE_OP Mask<R> is_function() const { return is_bare() || torque <= this->steepest(); }

  // Whether the quotient serves. The rounding of f has cancelled in gV. The tap tells its size, or
  // else dense vectors may show it on the diagonal.
  TLE_FN Mask<R> divides(GradientScales<R> scales) const {
    const R ulp = Limits<R>::ulp, gap = this->gap;
    const R moved =
        ulp * this->larger * select(is_bare(), torque / gap, this->likely_slope(torque, gap));
    const auto is_small = is_dense && on > R(0) && on < moved * R(1. / 256);
    const R shown = R(2) * select(on < R(16) * moved, on, seen);
    const R known = ulp * max(size * R(1. / 16), cancelled * R(0.7));
    const R error = max(known, select(is_small, R(0), R(0.375) * moved)) +
                    select(R(16) * cancelled > size, R(0), shown);
    return this->resolves(torque, gap, error, scales) && (is_function() || !this->tied);
  }

  // The entry, for a loss of both values and vectors.
  TLE_FN T settled(T quotient, GradientScales<R> scales) const {
    const R ulp = Limits<R>::ulp, gap = this->gap, pull = this->pull;
    const auto is_even = this->is_even(scales);
    const auto is_slight = torque <= root_ulp<R>() * size, is_unused = size == R(0);
    const auto is_held = (is_slight && is_even) || (!is_slight && this->tied && !is_function());
    const auto is_hidden =
        (is_unused || this->larger == R(0)) && is_close && this->pulls_differ(scales);

    // The stirring shows a function's entry as a difference of the two cotangents, of sqrt(ulp)
    // times its size. A loss with no derivative has a far larger torque beside that difference.
    const R difference = modulus(this->g_i - this->g_j), last_place = ulp * this->larger;
    const auto is_stirred_in = gap < R(kPerhapsStirredUlps) * last_place &&
                               this->pulls_differ(scales) &&
                               torque <= sqrt(root_ulp<R>()) * this->larger * difference;
    const auto has_no_entry = gap < R(kSurelyStirredUlps) * last_place && is_on_one_side &&
                              R(4) * difference <= slack_for(this->change(scales)) * pull;

    const T nan = T(R(Limits<R>::nan));
    const T used = select(divides(scales), quotient, select(is_held, zero<T>(), nan));
    const auto is_blank = is_unused || (is_even && is_noise) || has_no_entry;
    return select(is_hidden || is_stirred_in, nan, select(is_blank, zero<T>(), used));
  }
};

template <class Team, class T, class Entry>
TLE_FN void divide_general_turns(Team team, Turns<T, T> turns, Entry entry) {
  const Matrix<T> x = turns.x;
  TLE_UNROLL for (int i : team.share(0, x.rows)) {
    TLE_UNROLL for (int j = 0; j < x.rows; ++j) {
      if (j == i) continue;
      x(i, j) = entry(i, j, over_gap(x(i, j), conj(turns.values[j] - turns.values[i])));
    }
  }
  team.sync();
  turns.set_diagonal(team);
}

template <class Team, class T, class R>
TLE_FN void vouch_for_rows(Team team, Turns<T, T> turns, Tap<T> tap, GradientScales<R> scales) {
  tap.measure(team, turns.g);
  TLE_UNROLL for (int i : team.share(0, turns.x.rows)) {
    R vouched = 0;
    TLE_UNROLL for (int j = 0; j < turns.x.rows; ++j) {
      if (j == i || !any(peak(turns.values[j] - turns.values[i]) <= turns.reach)) continue;
      const GeneralPair<T> pair(turns, scales.largest, tap.cancelled(i, j), i, j);
      const TappedPair<T> tapped(turns, tap, pair, scales, i, j);
      vouched = select(tapped.vouches, R(1), vouched);
    }
    tap.vouched[i] = vouched;
  }
  team.sync();
}

template <class Team, class T>
TLE_RARE Real<T> judge_general_turns(Team team, Turns<T, T> turns, Tap<T> tap, bool with_values) {
  using R = Real<T>;
  const GradientScales<R> scales(team, turns);
  const bool is_tapped = with_values && any(largest_entry(team, tap.y) > R(0));
  if (is_tapped) vouch_for_rows(team, turns, tap, scales);
  R due = 0;
  divide_general_turns(team, turns, [&](int i, int j, T quotient) {
    if (!any(peak(turns.values[j] - turns.values[i]) <= turns.reach)) return quotient;
    const GeneralPair<T> pair(turns, scales.largest, is_tapped ? tap.cancelled(i, j) : R(0), i, j);
    if (!with_values) return select(pair.near && (pair.tied || pair.is_noise), zero<T>(), quotient);
    T turn = pair.settled(quotient, scales);
    if (is_tapped) {
      turn = TappedPair<T>(turns, tap, pair, scales, i, j).settled(tap, pair, scales, i, j, turn);
    }
    const auto is_unknown = real(turn) != real(turn) && is_finite(pair.torque + pair.pull);
    due = select(pair.near && is_unknown, R(1), due);
    return select(pair.near, turn, quotient);
  });
  return team.largest(due);
}

// As `hermitian_turns`.
template <class Team, class T>
TLE_FN Real<T> general_turns(Team team, Turns<T, T> turns, Tap<T> tap, bool any_near,
                             bool with_values) {
  if (any_near) return judge_general_turns(team, turns, tap, with_values);
  divide_general_turns(team, turns, [](int, int, T quotient) { return quotient; });
  return Real<T>(0);
}

template <class Team, class T>
TLE_FN Mask<Real<T>> has_close_pair(Team team, Vector<T> values, Real<T> bound) {
  using R = Real<T>;
  R found = 0;
  TLE_UNROLL for (int i : team.share(0, values.size)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) {
      found = select(peak(values[j] - values[i]) <= bound, R(1), found);
    }
  }
  return team.largest(found) > R(0);
}

}  // namespace tle
