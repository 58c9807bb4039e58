// The vjp of torch_linalg_ext/_ops/svd.py in one pass. `info` reports a failed phase check, and
// the integer that a warning of ties is due. Without `vectors`, only S has a cotangent; with
// `both_sides`, U and Vh both have one.
#pragma once

#include "algorithms/hermitian_turns.h"
#include "algorithms/phase.h"
#include "algorithms/singular_vectors.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SvdBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(m, m if full else min(m,n)), real(min(m,n)), (n if full else min(m,n), n), "
      "(m, m if full else min(m,n)), real(min(m,n)), (n if full else min(m,n), n) "
      "-> (m,n), int() ?report_ties, info",
      "check_phase report_ties with_values vectors full both_sides"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kCheckPhase = signature.flag("check_phase"),
                       kVectors = signature.flag("vectors"), kFull = signature.flag("full");
  static constexpr int kWithValues = signature.flag("with_values"),
                       kBothSides = signature.flag("both_sides");
  Workspace<R>& memory;
  Problem p;
  int k = p.shorter(), length = p.longer(), count = p.has(kFull) ? length : k;
  // x diag(s) y^T is A, or the transpose of a wide A. Only x has extra vectors.
  Matrix<T> x{memory, length, count}, y{memory, k, k}, gx{memory, length, count}, gy{memory, k, k};
  Matrix<T> along_x{memory, count, k}, along_y{memory, k, k};
  Vector<R> s{memory, k}, gs{memory, k}, due{memory, 1};
  Ties<R> ties{memory, k, length};
  Matrix<R> terms{memory, k, k};
  ClusterFits<R> fits{memory, k};
  Matrix<T> thin = x.first_cols(k), g_thin = gx.first_cols(k);
  Matrix<T> along_thin = along_x.transposed().first_cols(k).transposed();
  Matrix<T> u = p.m < p.n ? y : x, gu = p.m < p.n ? gy : gx;
  Matrix<T> vt = p.m < p.n ? x : y, gvt = p.m < p.n ? gx : gy;

  constexpr SvdBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {u,  s, vt.transposed(), gu, gs, gvt.transposed(), p.m < p.n ? thin.transposed() : thin,
            due};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    Mask<R> depends = R(0) > R(0);
    if (p.has(kVectors)) {
      depends = turn_pivots(team);
      turn_vectors(team);
    } else {
      assign(team, g_thin, [&](int i, int j) { return x(i, j) * gs[j]; });
      if (team.leader()) due[0] = R(0);
    }
    multiply(team, g_thin, y.transposed(), thin);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }

  // A row of Vh is the conjugate of a right vector, so it turns against its left vector.
  template <class Team>
  TLE_FN Mask<R> turn_pivots(Team team) const {
    const auto of_left = [&](int j) { return imag(dot(u.col(j), gu.col(j))); };
    const auto depends = keep_pivots_real(team, vt, gvt, squared_norm(gu), [&](int j) {
      return imag(dot(vt.col(j), gvt.col(j))) - (j < k ? of_left(j) : R(0));
    });
    if (u.cols == k) return depends;
    const R others = squared_norm(gu.first_cols(k)) + squared_norm(gvt);
    const auto of_extra = keep_pivots_real(team, u.from(0, k), gu.from(0, k), others,
                                           [&](int j) { return of_left(k + j); });
    return depends || of_extra;
  }

  // g_thin <- the gradient times conj(y).
  template <class Team>
  TLE_FN void turn_vectors(Team team) const {
    multiply(team, Adjoint<T>(thin), g_thin, along_thin);
    multiply(team, Adjoint<T>(y), gy, along_y);
    const Matrix<T> inner = along_y, apart = gy;
    const Turns<T, R> turns{inner, terms, s, gs, ties.tolerance, near_gap(s)};
    const R bound = tie_tolerance(s);
    const bool any_near =
        k > 0 && any(has_close_neighbours(s, turns.reach) || s[k - 1] + s[k - 1] <= bound);
    R unseen = 0, steepest = 0;
    if (any_near) {
      ties.measure(team, s, thin, y);
      turns.measure_terms(team, [&](int i, int j) { return terms_of(i, j); });
      steepest = largest_modulus(gs) / root_ulp<R>();
      if (p.has(kWithValues) && p.has(kBothSides) && any(s[k - 1] == R(0))) {
        unseen = spoil_hidden_zeros(team, thin, g_thin, s, gs, fits.slope);
      }
    }
    // Where values are tied with zero, only a function that vanishes there keeps its quotient.
    const auto dropped = [&](int i, int j, R torque, R size) {
      const R sum = s[i] + s[j];
      return ties.dropped(i, j, sum, bound, torque, size) &&
             (ties.is_noise(torque, size) || !(torque < steepest * sum));
    };

    TLE_UNROLL for (int i : team.share(0, k)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) {
        const T below = conj(along_y(i, j)), above = conj(along_y(j, i));
        T torque = (along_x(i, j) - conj(along_x(j, i))) - (below - conj(above));
        if (any_near) {
          const auto drop = dropped(i, j, abs1(torque), terms(i, j) + terms(j, i));
          torque = select(drop, zero<T>(), torque);
        }
        apart(i, j) = j < i || is_complex<T> ? over_gap(torque * R(0.5), s[i] + s[j]) : zero<T>();
        inner(i, j) = along_x(i, j) + below;
        inner(j, i) = along_x(j, i) + above;
      }
    }
    team.sync();
    const R found = hermitian_turns(team, turns, fits, any_near, p.has(kWithValues));
    report_unless_failed(team, any_near, max(found, unseen), y, due);
    assign(team, inner, [&](int i, int j) {
      return j <= i ? inner(i, j) + apart(i, j) : inner(i, j) - conj(apart(j, i));
    });

    if (length == k) {
      multiply(team, thin, inner, g_thin);
    } else {
      multiply(team, Adjoint<T>(gx.from(0, k)), thin, along_x.from(k, 0));
      leave_span(team, x, along_x, s, g_thin, [&](int j, R after, R before) {
        return any_near ? dropped(j, j, after, before) : R(0) > R(0);
      });
      add_within_span(team, thin, inner, g_thin);
    }
  }

  TLE_FN R terms_of(int i, int j) const {
    return size_of_terms(x.col(i), gx.col(j)) + size_of_terms(y.col(i), gy.col(j));
  }
};

}  // namespace tle
