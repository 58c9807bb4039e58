// linalg_eig_backward of torch_linalg_ext/_ops/eig.py in one pass. `info` reports a failed phase
// check, and the integer that a warning of ties is due.
#pragma once

#include "algorithms/general_turns.h"
#include "algorithms/lu.h"
#include "algorithms/phase.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/ties.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct EigBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(n,n), (n), (n,n), (n), (n,n) -> (n,n), int() ?report_ties, info",
      "check_phase report_ties with_values"};
  static constexpr Family family = Family::kSchur;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  static constexpr int kWithValues = signature.flag("with_values");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, inverse{memory, p.n, p.n}, g{memory, p.n, p.n};
  Matrix<T> work{memory, p.n, p.n};
  Vector<T> values{memory, p.n}, g_values{memory, p.n}, step{memory, p.n}, along{memory, p.n};
  Vector<R> swaps{memory, p.n}, due{memory, 1};
  Ties<R> ties{memory, p.n, p.n};
  Matrix<R> terms{memory, p.n, p.n};
  Tap<T> tap{memory, p.n};

  constexpr EigBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, g, g_values, tap.y, work, due}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R largest = max_or_nan(largest_entry(team, g), largest_entry(team, g_values.as_column()));
    assign(team, along.as_column(), [&](int j, int) { return dot(v.col(j), g.col(j)); });
    const auto depends = keep_pivots_real(team, v, g, R(0), [&](int j) { return imag(along[j]); });
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      const R length = real(along[j]);
      TLE_UNROLL for (int i = 0; i < p.n; ++i) g(i, j) = g(i, j) - v(i, j) * length;
    }
    team.sync();

    assign(team, work, [&](int i, int j) { return v(i, j); });
    lu_factor(team, work, swaps);
    lu_invert(team, work, swaps, inverse);
    Mask<R> dependent = is_ill_conditioned(team);
    const Turns<T, T> turns{work, terms, values, g_values, ties.tolerance, near_gap(values)};
    const bool any_near = any(has_close_pair(team, values, turns.reach));
    if (any_near) {
      const R bound = tie_tolerance(values);
      const Mask<R> crowded = has_close_pair(team, values, bound);
      if (any(crowded)) {
        for (int pass = 0; pass < 2; ++pass) refine_inverse(team, crowded, pass == 1);
      }
      ties.measure(team, values, [&](int k, int i) { return participation(k, i); });
      if (any(crowded)) {
        const auto defective = has_defective_tie(team, bound);
        dependent = dependent || defective;
      }
      turns.measure_terms(team, [&](int i, int j) { return size_of_terms(v.col(i), g.col(j)); });
      assign(team, tap.overlaps, [&](int i, int j) {
        R sum = 0;
        TLE_UNROLL for (int k = 0; k < p.n; ++k) sum = sum + modulus(v(k, i) * inverse(j, k));
        return sum;
      });
    }

    multiply(team, Adjoint<T>(v), g, work);
    TLE_UNROLL for (int i : team.share(0, p.n)) work(i, i) = along[i];
    team.sync();
    const R found = general_turns(team, turns, tap, any_near, p.has(kWithValues));
    if (team.leader()) due[0] = select(dependent, R(0), found);
    multiply(team, work, Adjoint<T>(v), g);
    multiply(team, Adjoint<T>(inverse), g, work);

    const R factor = select(dependent, R(Limits<R>::nan), R(1));
    assign(team, work,
           [&](int i, int j) { return select(largest == R(0), zero<T>(), work(i, j) * factor); });
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }

  // Newton's step. The noise that elimination leaves in the inverse's zero blocks would lend the
  // large values' level to the small ones, and so tie them. What still shrinks in the last step is
  // such noise, and becomes zero.
  template <class Team>
  TLE_FN void refine_inverse(Team team, Mask<R> wanted, bool last) const {
    multiply(team, inverse, v, work);
    assign(team, work, [&](int i, int j) { return (i == j ? one<T>() : zero<T>()) - work(i, j); });
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      multiply(team, work, inverse.col(j).as_column(), step.as_column());
      assign(team, inverse.col(j).as_column(), [&](int i, int) {
        const T known = inverse(i, j), refined = known + step[i];
        const auto is_noise = peak(refined) < peak(known) * R(last ? 0.5 : 0);
        return select(wanted, select(is_noise, zero<T>(), refined), known);
      });
    }
  }

  TLE_OP R participation(int k, int i) const { return sqrt(abs2(v(k, i) * inverse(i, k))); }

  // The two halves of the rule in torch_linalg_ext/_formulas/left_vectors.py.

  template <class Team>
  TLE_FN Mask<R> is_ill_conditioned(Team team) const {
    R worst = 0;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      R sum = 0;
      TLE_UNROLL for (int k = 0; k < p.n; ++k) sum = sum + participation(k, i);
      worst = max_or_nan(worst, abs(sum));
    }
    worst = team.largest(worst);
    team.sync();
    return !(worst * R(8 * Limits<R>::ulp) < R(1));
  }

  template <class Team>
  TLE_FN Mask<R> has_defective_tie(Team team, R bound) const {
    R verdict = 0;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      R largest = 0;
      TLE_UNROLL for (int k = 0; k < p.n; ++k) largest = max(largest, peak(inverse(i, k)));
      const R down = Scale<R>(largest).down;
      TLE_UNROLL for (int j = 0; j < p.n; ++j) {
        const auto member = ties.doubtful(i, j, modulus(values[j] - values[i]), bound);
        T overlap = zero<T>();
        if (any(member)) {
          TLE_UNROLL for (int k = 0; k < p.n; ++k) {
            overlap = plus_product(overlap, conj(inverse(i, k) * down), inverse(j, k) * down);
          }
        }
        work(i, j) = select(member, overlap, zero<T>());
      }
      R projected = 0;
      TLE_UNROLL for (int k = 0; k < p.n; ++k) {
        T sum = zero<T>();
        TLE_UNROLL for (int j = 0; j < p.n; ++j) sum = plus_product(sum, v(k, j), work(i, j));
        projected = projected + abs2(sum);
      }
      verdict = select(projected < abs2(work(i, i)) * R(Limits<R>::ulp), R(1), verdict);
    }
    verdict = team.largest(verdict);
    team.sync();
    return verdict > R(0);
  }
};

}  // namespace tle
