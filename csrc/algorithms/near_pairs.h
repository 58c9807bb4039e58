// What the rules for the turns of Hermitian and of general matrices share.
//
// Both make x = V^H gV into the gradient in the vectors' basis: g on the diagonal, and elsewhere a
// torque over a gap. That quotient stands unless the two values are near, which is within
// sqrt(ulp) of the largest. torch_linalg_ext/_fallbacks/turns.py has the same rules.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/ties.h"

namespace tle {

// The error of a quotient that nothing better replaces.
inline constexpr double kToleratedError = 0.01;
// How far the quotient of a function may exceed the cotangents of its two values.
inline constexpr int kSteepest = 256;
// The rounding of a value's cotangent, which the loss has computed in many steps.
inline constexpr int kFitUlps = 64;

template <class T>
TLE_FN Real<T> near_gap(Vector<T> values) {
  return largest_modulus(values) * root_ulp<Real<T>>();
}

// The operands of a rule. terms(i, j) is the size of what was summed to x(i, j). It and the
// tolerances are read only for pairs whose gap is within `reach`.
template <class T, class Value>
struct Turns {
  using R = Real<T>;
  Matrix<T> x;
  Matrix<R> terms;
  Vector<Value> values, g;
  Vector<R> tolerance;
  R reach;

  TLE_OP R gap(int i, int j) const { return modulus(values[j] - values[i]); }

  // Sets terms(i, j) to term(i, j) for the near pairs and the diagonal.
  template <class Team, class Term>
  TLE_FN void measure_terms(Team team, Term term) const {
    TLE_UNROLL for (int i : team.share(0, x.rows)) {
      TLE_UNROLL for (int j = 0; j < x.rows; ++j) {
        terms(i, j) = any(peak(values[j] - values[i]) <= reach) ? term(i, j) : R(0);
      }
    }
    team.sync();
  }

  template <class Team>
  TLE_FN void set_diagonal(Team team) const {
    TLE_UNROLL for (int i : team.share(0, x.rows)) x(i, i) = T(g[i]);
    team.sync();
  }
};

// Sizes against which a part of one matrix's gradient is negligible.
template <class R>
struct GradientScales {
  R largest;    // of the values
  R entry;      // the largest of x
  R typical;    // of a quotient by a wide gap
  R strongest;  // of those and of the values' cotangents

  template <class Team, class T, class Value>
  TLE_FN GradientScales(Team team, Turns<T, Value> turns)
      : largest(largest_modulus(turns.values)),
        entry(largest_entry(team, turns.x)),
        typical(select(largest > R(0), entry / largest, R(0))),
        strongest(max(typical, largest_modulus(turns.g))) {}
};

// The share by which cotangents may miss a fit, if the slope changes by that share.
template <class R>
TLE_OP R slack_for(R change) {
  return R(kFitUlps * Limits<R>::ulp) + min(R(8) * change, R(4) * root_ulp<R>());
}

template <class Value>
struct NearPair {
  using R = Real<Value>;
  Value g_i, g_j;
  R gap, larger, pull;  // `larger` of the two moduli; `pull` is the size of the two cotangents
  Mask<R> near, tied;

  template <class T>
  TLE_FN NearPair(Turns<T, Value> turns, int i, int j)
      : g_i(turns.g[i]),
        g_j(turns.g[j]),
        gap(turns.gap(i, j)),
        larger(max(modulus(turns.values[i]), modulus(turns.values[j]))),
        pull(modulus(g_i) + modulus(g_j)),
        near(gap <= turns.reach),
        tied(gap <= max(turns.tolerance[i], turns.tolerance[j])) {}

  // By what share a smooth function's slope may differ across the gap, within a small factor.
  TLE_OP R change(GradientScales<R> scales) const {
    const R span = select(gap < root_ulp<R>() * larger, larger, scales.largest);
    return select(gap > R(0), gap / span, R(0));
  }

  // The most by which a function's values may differ across the gap, times G[i, j].
  TLE_OP R steepest() const { return R(kSteepest) * (gap + R(Limits<R>::ulp) * larger) * pull; }

  // The size of G[i, j] f', if the loss is one of a function.
  TLE_OP R likely_slope(R torque, R divisor) const {
    return select(gap > R(0), min(max(torque / divisor, pull), R(kSteepest) * pull), pull);
  }

  // Whether the loss uses both values, and not symmetrically. The stirring of zeros shows only
  // in the last digits of their cotangents.
  TLE_OP Mask<R> pulls_differ(GradientScales<R> scales) const {
    const R slack = slack_for(change(scales)) * select(larger == R(0), R(0.25), R(1));
    return modulus(g_i - g_j) > slack * scales.strongest && !is_zero(g_i) && !is_zero(g_j);
  }

  // Whether the torque may be that of a function's entry, which the stirring shows as a difference
  // of the two cotangents, of sqrt(ulp) times its size.
  TLE_OP Mask<R> may_be_stirred_in(R torque, GradientScales<R> scales) const {
    const R reach = R(4) * (gap + R(Limits<R>::ulp) * larger) * modulus(g_i - g_j);
    return pulls_differ(scales) && torque * root_ulp<R>() <= reach;
  }

  // Whether torque / divisor has a small error, beside itself or beside the rest of the gradient.
  TLE_OP Mask<R> resolves(R torque, R divisor, R error, GradientScales<R> scales) const {
    return gap > R(0) &&
           error <= R(kToleratedError) * max(torque, divisor * max(pull, scales.typical));
  }
};

// due[0] <- found. A failed matrix, whose vectors are zero, has no tie.
template <class Team, class T, class R>
TLE_FN void report_unless_failed(Team team, bool any_near, R found, Matrix<T> v, Vector<R> due) {
  if (any_near) found = select(largest_entry(team, v) > R(0), found, R(0));
  if (team.leader()) due[0] = found;
}

}  // namespace tle
