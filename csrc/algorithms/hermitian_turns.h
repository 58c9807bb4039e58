// The gradient in the basis of orthonormal vectors, at ties too.
//
// For a loss of V f(L) V^H whose cotangent in that basis is G, x(i, j) = 2 G[i, j] f[j] and
// g[j] = G[j, j] f'[j]. The wanted entry G[i, j] f' is the torque x(i, j) - conj x(j, i) over twice
// the gap, which is noise at a tie. But x then still holds G up to a factor, which the diagonal
// gives, and a cluster has more values than the one that it takes. The others check it.
#pragma once

#include "algorithms/near_pairs.h"

namespace tle {

// The widest gap between values whose vectors were stirred, once they are parted.
inline constexpr int kStirredUlps = 13;

template <class T>
struct HermitianPair : NearPair<Real<T>> {
  using R = Real<T>;
  T a, b;                             // 2 G[i, j] times f[j], and times f[i]
  R d_i, d_j, rise, torque, off, on;  // `rise` is the gap with its sign
  R size, noise;                      // of the terms of the torque, and a bound on its rounding

  // A sparse vector meets few entries of G, which may be small by cancellation. The diagonal then
  // says more of their rounding.
  TLE_FN HermitianPair(Turns<T, R> turns, int i, int j)
      : NearPair<R>(turns, i, j),
        a(turns.x(i, j)),
        b(conj(turns.x(j, i))),
        d_i(real(turns.x(i, i))),
        d_j(real(turns.x(j, j))),
        rise(turns.values[j] - turns.values[i]),
        torque(modulus(a - b)),
        off(modulus(a) + modulus(b)),
        on(abs(d_i) + abs(d_j)),
        size(turns.terms(i, j) + turns.terms(j, i) + min(on, R(256) * off)),
        noise(size * R(kNoiseUlps * Limits<R>::ulp)) {}

  // What the torque changes by if f's argument is rounded. A function that cancels, as sqrt(L) - 1
  // does, has that error however small it is.
  TLE_OP R moved() const {
    return R(Limits<R>::ulp) * this->larger * this->likely_slope(torque, this->gap + this->gap);
  }

  TLE_OP Mask<R> vanishes() const { return R(64) * on < this->pull * this->larger; }

  // What the torque's own rounding seldom exceeds.
  TLE_OP R rounding() const { return size * R(Limits<R>::ulp / 8); }

  // Where f all but vanishes it may have cancelled, and so have been rounded once more.
  TLE_OP R likely_error() const { return rounding() + moved() * select(vanishes(), R(1), R(0.5)); }

  // Whether a fit may do better than the quotient.
  TLE_OP Mask<R> wants_fit() const {
    return this->near && (this->tied || !(torque * root_ulp<R>() > likely_error()));
  }

  TLE_OP Mask<R> joins_fit() const {
    return wants_fit() && modulus(a) > size * root_ulp<R>() * R(1. / 16);
  }

  // f[i] / f[j].
  TLE_OP R ratio() const { return select(torque > noise, real(b / Divisor<T>(a)), R(1)); }

  // 2 G[j, j] f[i].
  TLE_OP R abscissa() const { return d_j * ratio(); }

  // How far the torque is from the one that this entry would have.
  TLE_OP R miss(T entry) const { return modulus(entry * (rise + rise) - (a - b)); }

  // With sparse cotangents, this may be all that shows a second function.
  TLE_OP Mask<R> agrees(T entry) const { return miss(entry) <= noise * R(0.25) + R(2) * moved(); }

  // Whether the torque has kept its digits, and gives this entry too.
  TLE_OP Mask<R> confirms(T entry) const {
    return torque * root_ulp<R>() > rounding() && miss(entry) < R(4) * root_ulp<R>() * torque;
  }

  // The entry of one function, from this pair alone.
  TLE_OP T by_its_diagonal() const {
    return (a + b) / (R(2) * on) * (flip_sign(this->g_i, d_i) + flip_sign(this->g_j, d_j));
  }

  // Whether the pair's cotangents are those of one function, to within a share.
  TLE_OP Mask<R> fits_within(R share) const {
    return abs(this->g_i * (d_j / on) - this->g_j * (d_i / on)) < this->pull * share &&
           torque < min(off * R(0.25), (off + on) * R(1. / 32)) && on > off * R(1. / 32);
  }
};

// What the other values say of value i and its nearer neighbour j. If the vectors' cotangent is
// that of one function, conj x(k, i) x(j, k) over conj x(k, j) x(i, k) is f[i] / f[j] for every k.
template <class R>
struct Witness {
  Mask<R> is_next;  // whether j is i + 1
  R ratio;
  R defect = 0;    // the share by which the others disagree
  R contrast = 0;  // the share by which f differs at them
  R rest;          // the share of all but the weightiest of them
  R balance;       // how strongly they meet j, beside i
  R row = 0;       // the largest x(i, k), as a share of x's largest entry

  template <class T>
  TLE_FN Witness(Turns<T, R> turns, GradientScales<R> scales, int i) {
    const Matrix<T> x = turns.x;
    const int before = i > 0 ? i - 1 : i + 1, after = i + 1 < x.rows ? i + 1 : i - 1;
    is_next = before == after ? R(after) > R(i) : turns.gap(i, after) < turns.gap(i, before);
    const auto for_others = [&](R weight, auto body) {
      TLE_UNROLL for (int k = 0; k < x.rows; ++k) {
        if (k == i) continue;
        const R used = select(select(is_next, R(after), R(before)) == R(k), R(0), R(1));
        const T a = x(i, k) / scales.entry * used, b = conj(x(k, i)) / scales.entry * used;
        const T row_j = select(is_next, x(after, k), x(before, k)) / scales.entry;
        const T column_j = conj(select(is_next, x(k, after), x(k, before))) / scales.entry;
        body(b * row_j / weight, column_j * a / weight, a, b);
      }
    };
    R weight = 0, own = 0, heaviest = 0, cross = 0, square = 0;
    for_others(R(1), [&](T p, T, T a, T b) {
      weight = weight + modulus(p), heaviest = max(heaviest, modulus(p));
      own = own + modulus(a * b), row = max(row, modulus(a));
    });
    for_others(weight, [&](T p, T q, T a, T b) {
      cross = cross + real(p * conj(q)), square = square + abs2(q);
      contrast = contrast + modulus(p) * modulus(a - b) / nonzero(modulus(a) + modulus(b));
    });
    ratio = cross / square, rest = R(1) - heaviest / weight, balance = weight / own;
    for_others(weight, [&](T p, T q, T, T) { defect = defect + modulus(p - q * ratio); });
  }

  // Whether they vouch for one function, so that the pair's two equations need no check. A
  // vector that they meet only by its stirring is no evidence.
  TLE_OP Mask<R> vouches_for(R own_ratio) const {
    return defect + abs(own_ratio / ratio - R(1)) < root_ulp<R>() * contrast &&
           min(balance, R(1) / balance) > R(4) * root_ulp<R>();
  }

  // Whether they show no second function. One value alone shows it only in the ratio.
  TLE_OP Mask<R> sees_no_other() const {
    return row < R(256 * Limits<R>::ulp) ||
           (defect < R(kToleratedError / 4) && abs(ratio - R(1)) < R(1. / 32) + R(4) * rest);
  }
};

// For each value i, g = slope * abscissa / unit + c on its cluster. The unit is 0 if nothing fits.
// `single` is 1 where the other values show no second function.
template <class R>
struct ClusterFits {
  Vector<R> slope, unit, single;

  constexpr ClusterFits(Workspace<R>& memory, int n)
      : slope(memory, n), unit(memory, n), single(memory, n) {}

  // The loss may be a symmetric function of the values beside a projector (no slope), one matrix
  // function (no c) or the sum of both. It takes a third member to check that, or a witness, or the
  // torque.
  template <class T>
  TLE_FN void fit(Turns<T, R> turns, GradientScales<R> scales, int i) const {
    const auto for_others = [&](auto body) {
      TLE_UNROLL for (int j = 0; j < turns.x.rows; ++j) {
        if (j == i || !any(turns.gap(i, j) <= turns.reach)) continue;
        const HermitianPair<T> pair(turns, i, j);
        body(pair.joins_fit(), pair, j);
      }
    };
    const R own_x = real(turns.x(i, i)), own_g = turns.g[i];
    R count = 1, low = own_x, high = own_x, top = abs(own_g), change = 0, blur = 0, span = 0;
    bool any_near = false;
    for_others([&](Mask<R> joins, const HermitianPair<T>& pair, int) {
      any_near = true;
      const R x = select(joins, pair.abscissa(), own_x), a = modulus(pair.a), b = modulus(pair.b);
      // The torque shows how f changes well before it passes the bound on its rounding.
      const auto is_gentle =
          R(8) * pair.torque > pair.noise && pair.torque < R(4) * root_ulp<R>() * pair.off;
      const R its_change = pair.change(scales) + select(is_gentle, pair.torque / pair.off, R(0));
      count = count + select(joins, R(1), R(0));
      low = min(low, x), high = max(high, x);
      top = max(top, select(joins, abs(pair.g_j), R(0)));
      change = max(change, select(joins, its_change, R(0)));
      span = max(span, select(joins, a, R(0)));
      blur = max(blur, select(joins, pair.size * (b / max(a, b)), R(0)));
    });
    slope[i] = unit[i] = single[i] = R(0);
    if (!any_near) return;
    const Witness<R> witness(turns, scales, i);
    single[i] = select(turns.x.rows > 2 ? witness.sees_no_other() : R(0) > R(0), R(1), R(0));
    if (!any(count > R(1))) return;

    const R x_unit = max(-low, high), g_unit = nonzero(top), slack = slack_for(change);
    const auto for_members = [&](auto body) {
      body(R(0) == R(0), own_x / x_unit, own_g / g_unit);
      for_others([&](Mask<R> joins, const HermitianPair<T>& pair, int) {
        body(joins, pair.abscissa() / x_unit, pair.g_j / g_unit);
      });
    };
    low = low / x_unit, high = high / x_unit, blur = blur * R(Limits<R>::ulp) / x_unit;
    const R middle = (low + high) * R(0.5);  // about which the sums do not cancel
    R sum_x = 0, sum_g = 0, sum_xx = 0, sum_xg = 0, inmost = 0;
    for_members([&](Mask<R> joins, R x, R g) {
      inmost = max(inmost, select(joins, min(x - low, high - x), R(0)));
      x = select(joins, x - middle, R(0)), g = select(joins, g, R(0));
      sum_x = sum_x + x, sum_g = sum_g + g, sum_xx = sum_xx + x * x, sum_xg = sum_xg + x * g;
    });
    const R shift = sum_x / count, x_mean = middle + shift, g_mean = sum_g / count;
    const R variance = sum_xx / count - shift * shift, covariance = sum_xg / count - shift * g_mean;
    const R through_zero = (covariance + x_mean * g_mean) / (variance + x_mean * x_mean);
    const R affine = covariance / variance;

    for_others([&](Mask<R> joins, const HermitianPair<T>& pair, int j) {
      const auto is_partner = joins && select(witness.is_next, R(i + 1), R(i - 1)) == R(j);
      const T entry = pair.b / x_unit * (affine * top);
      const auto is_vouched =
          (witness.vouches_for(pair.ratio()) && pair.agrees(entry)) || pair.confirms(entry);
      inmost = select(is_partner && count == R(2) && is_vouched, high - low, inmost);
    });
    Mask<R> is_even = R(0) == R(0), is_function = is_even;
    Mask<R> is_sum = inmost > R(16) * (slack + blur);
    for_members([&](Mask<R> joins, R x, R g) {
      const auto fits = [&](R residual, R r) {
        return !joins || abs(residual) <= slack + abs(r) * blur;
      };
      is_even = is_even && fits(g - g_mean, R(0));
      is_function = is_function && fits(g - through_zero * x, through_zero);
      is_sum = is_sum && fits(g - g_mean - affine * (x - x_mean), affine);
    });
    // Equal abscissae would fit a projector and a function alike. So may those that only the
    // stirring has made, whose slope is lost in the slack and yet counts off the diagonal.
    span = span / x_unit;
    const auto is_short =
        top > R(0) && R(32) * root_ulp<R>() * span > R(1) && high - low < R(16) * slack * span;
    const auto known = count > R(1) && high - low > R(4) * (slack + blur) &&
                       blur < R(16) * root_ulp<R>() && (is_even || is_function || is_sum) &&
                       !(is_even && is_short);
    slope[i] = select(known && !is_even, select(is_function, through_zero, affine) * top, R(0));
    unit[i] = select(known, x_unit, R(0));
  }

  template <class T>
  TLE_OP T estimate(int i, T entry) const {
    return select(unit[i] > R(0), entry / unit[i] * slope[i], zero<T>());
  }
};

// The entry (i, j) of a near pair, for a loss of both values and vectors.
template <class T, class R>
TLE_FN T settled_turn(Turns<T, R> turns, ClusterFits<R> fits, GradientScales<R> scales,
                      const HermitianPair<T>& pair, int i, int j, T quotient) {
  const R torque = pair.torque, gap = pair.gap, pull = pair.pull, on = pair.on, off = pair.off;
  const R count = select(fits.unit[i] > R(0), R(1), R(0)) + select(fits.unit[j] > R(0), R(1), R(0));
  const T fitted = (fits.estimate(i, pair.b) + fits.estimate(j, pair.a)) / count;
  // Beyond its usual rounding, the torque may hold a weak term of the loss on the vectors
  // themselves. The quotient then stands, if it would be right even at several times that rounding.
  const R error = pair.likely_error();
  const auto is_resolved = pair.resolves(torque, gap + gap, error, scales);
  const auto is_overruled = pair.resolves(torque, gap + gap, R(5) * error, scales) &&
                            pair.miss(fitted) > pair.rounding() + R(2) * pair.moved();
  const auto is_fitted =
      pair.wants_fit() && count > R(0) && (pair.tied || (pair.agrees(fitted) && !is_overruled));
  const auto is_single = min(fits.single[i], fits.single[j]) > R(0);

  // A function that vanishes on the cluster leaves the block blank, as an unused cluster does. It
  // cannot vanish at two different values but by cancellation, which is usual only at 1. There
  // cotangents in proportion to L - 1 are those of an energy at rest.
  const auto differ = pair.pulls_differ(scales);
  const R difference = abs(pair.g_i - pair.g_j), root = root_ulp<R>();
  const R from_i = turns.values[i] - R(1), from_j = turns.values[j] - R(1);
  const auto at_one = pair.tied && min(abs(from_i), abs(from_j)) <= R(Limits<R>::ulp) &&
                      abs(pair.g_i * from_j - pair.g_j * from_i) > pull * gap * (root / R(64));
  // The block is blank too if G's is, as when data are whitened by their own deficient covariance.
  // Then g is its rounding times f' / f, and f changes no faster than the values can be resolved.
  // A second function could hide beneath that, unless it would be negligible.
  const R span = pair.larger + R(8) * max(turns.tolerance[i], turns.tolerance[j]);
  const auto is_negligible = difference < min(R(kToleratedError), sqrt(root)) * scales.typical;
  const auto is_rounding = pull * span < pair.noise && (is_single || is_negligible);
  const auto is_blank = off <= pair.noise && on <= max(pair.noise, R(64) * off);
  const auto is_hidden =
      is_blank && differ && !is_rounding && (pair.size > R(0) || gap == R(0) || at_one);

  // With nothing on the diagonal there is no telling, and the quotient is never wrong.
  const R limit = R(2) * pair.steepest();
  const auto is_function = torque <= limit || (on == R(0) && pull == R(0));
  // One column alone may give the quotient too. That is the only check where f is zero in the
  // other.
  const auto is_confirmed =
      pair.confirms(pair.a / pair.d_j * pair.g_j) || pair.confirms(pair.b / pair.d_i * pair.g_i);
  const auto divides = is_confirmed || (is_resolved && (!pair.tied || (is_function && !is_hidden)));

  // Only values that are alike were stirred. On a null space of rounded zeros, g differs by noise.
  const auto is_stirred = differ && gap < R(kStirredUlps * Limits<R>::ulp) * pair.larger;

  // The loss changes as tied vectors turn, so it has no derivative, unless that is the rounding of
  // 16-bit products.
  const auto has_none = pair.tied && torque > pair.noise &&
                        !(is_stirred && pair.may_be_stirred_in(torque, scales)) &&
                        (!is_function || (torque > off * R(0.25) && on > limit));
  // Zero is no answer if the stirring shows an entry in g, or the torque one across a real gap.
  const auto shows_entry = pair.tied && is_stirred && difference < R(32) * root * scales.strongest;
  const auto is_slight =
      pull * (off / on) < root * max(pull, scales.typical) &&
      ((pair.tied && (!is_stirred || pair.vanishes())) || (!pair.tied && pair.agrees(zero<T>())));
  const auto is_nothing =
      !is_hidden && ((off <= pair.noise && (is_blank || !shows_entry)) || is_slight);

  // A function may be too steep for one fit over its cluster.
  const T local = pair.by_its_diagonal();
  const auto is_local = is_single && !is_blank && abs(pair.d_i - pair.d_j) > on * R(1. / 256) &&
                        pair.fits_within(slack_for(torque / off)) &&
                        (pair.tied || pair.agrees(local));

  const T held = select(pair.fits_within(R(1. / 32)), local, zero<T>());
  const T otherwise = select(is_nothing, zero<T>(), select(is_local, local, T(R(Limits<R>::nan))));
  return select(is_fitted, fitted, select(divides, quotient, select(has_none, held, otherwise)));
}

// Replaces the entries off the diagonal by entry(i, j, their quotient), and the diagonal by g.
template <class Team, class T, class R, class Entry>
TLE_FN void divide_hermitian_turns(Team team, Turns<T, R> turns, Entry entry) {
  const Matrix<T> x = turns.x;
  TLE_UNROLL for (int i : team.share(0, x.rows)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) {
      const T torque = (x(i, j) - conj(x(j, i))) * R(0.5);
      x(i, j) = entry(i, j, over_gap(torque, turns.values[j] - turns.values[i]));
      x(j, i) = conj(x(i, j));
    }
  }
  team.sync();
  turns.set_diagonal(team);
}

template <class Team, class T, class R>
TLE_RARE R infer_hermitian_turns(Team team, Turns<T, R> turns, ClusterFits<R> fits) {
  const GradientScales<R> scales(team, turns);
  TLE_UNROLL for (int i : team.share(0, turns.x.rows)) fits.fit(turns, scales, i);
  team.sync();
  R due = 0;
  divide_hermitian_turns(team, turns, [&](int i, int j, T quotient) {
    if (!any(turns.gap(i, j) <= turns.reach)) return quotient;
    const HermitianPair<T> pair(turns, i, j);
    const T turn = settled_turn(turns, fits, scales, pair, i, j, quotient);
    const auto is_unknown = real(turn) != real(turn) && is_finite(pair.torque + pair.pull);
    due = select(pair.near && is_unknown, R(1), due);
    return select(pair.near, turn, quotient);
  });
  return team.largest(due);
}

// Makes x the gradient. `any_near` says whether the terms and tolerances have been measured, and
// `with_values` whether the loss uses the values. Returns 1 where a warning is due.
template <class Team, class T, class R>
TLE_FN R hermitian_turns(Team team, Turns<T, R> turns, ClusterFits<R> fits, bool any_near,
                         bool with_values) {
  if (any_near && with_values) return infer_hermitian_turns(team, turns, fits);
  if (!any_near) {
    divide_hermitian_turns(team, turns, [](int, int, T quotient) { return quotient; });
    return R(0);
  }
  const GradientScales<R> scales(team, turns);
  team.sync();
  divide_hermitian_turns(team, turns, [&](int i, int j, T quotient) {
    const HermitianPair<T> pair(turns, i, j);
    const auto is_resolved =
        pair.resolves(pair.torque, pair.gap + pair.gap, pair.rounding(), scales);
    const auto is_noise = pair.torque < select(is_resolved, R(2) * pair.rounding(), pair.noise);
    return select(pair.near && (pair.tied || is_noise), zero<T>(), quotient);
  });
  return R(0);
}

}  // namespace tle
