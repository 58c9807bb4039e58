// The vjp of torch_linalg_ext/_ops/svd.py in one pass. `info` reports a failed phase check, and
// the integer that a tie was held fixed. Without `vectors`, only S has a cotangent.
#pragma once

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
      "check_phase report_ties vectors full"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kCheckPhase = signature.flag("check_phase"),
                       kVectors = signature.flag("vectors"), kFull = signature.flag("full");
  Workspace<R>& memory;
  Problem p;
  int k = p.shorter(), length = p.longer(), count = p.has(kFull) ? length : k;
  // x diag(s) y^T is A, or the transpose of a wide A. Only x has extra vectors.
  Matrix<T> x{memory, length, count}, y{memory, k, k}, gx{memory, length, count}, gy{memory, k, k};
  Matrix<T> along_x{memory, count, k}, along_y{memory, k, k};
  Vector<R> s{memory, k}, gs{memory, k}, held{memory, 1};
  Ties<R> ties{memory, k, length};
  Matrix<T> thin = x.first_cols(k), g_thin = gx.first_cols(k);
  Matrix<T> along_thin = along_x.transposed().first_cols(k).transposed();
  Matrix<T> u = p.m < p.n ? y : x, gu = p.m < p.n ? gy : gx;
  Matrix<T> vt = p.m < p.n ? x : y, gvt = p.m < p.n ? gx : gy;

  constexpr SvdBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {u,   s, vt.transposed(), gu, gs, gvt.transposed(), p.m < p.n ? thin.transposed() : thin,
            held};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    Mask<R> depends = R(0) > R(0);
    R any_held = 0;
    if (p.has(kVectors)) {
      depends = turn_pivots(team);
      any_held = turn_vectors(team);
    } else {
      assign(team, g_thin, [&](int i, int j) { return x(i, j) * gs[j]; });
    }
    if (team.leader()) held[0] = any_held;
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

  // g_thin <- the gradient times conj(y). Returns 1 where a tie was held fixed.
  template <class Team>
  TLE_FN R turn_vectors(Team team) const {
    multiply(team, Adjoint<T>(thin), g_thin, along_thin);
    multiply(team, Adjoint<T>(y), gy, along_y);
    const R bound = tie_tolerance(s);
    const bool close = k > 0 && any(has_close_neighbours(s, bound) || s[k - 1] + s[k - 1] <= bound);
    if (close) ties.measure(team, s, thin, y);

    R found = 0;
    const auto unless_tied = [&](T torque, R gap, int i, int j) {
      if (close && any(abs(gap) <= bound)) {
        const R terms = size_of_terms(x.col(i), gx.col(j)) + size_of_terms(x.col(j), gx.col(i)) +
                        size_of_terms(y.col(i), gy.col(j)) + size_of_terms(y.col(j), gy.col(i));
        const auto drop = ties.dropped(i, j, abs(gap), bound, abs1(torque), terms);
        found = select(drop && ties.doubtful(i, j, abs(gap), bound), R(1), found);
        torque = select(drop, zero<T>(), torque);
      }
      return over_gap(torque * R(0.5), gap);
    };
    const Matrix<T> inner = along_y;
    TLE_UNROLL for (int i : team.share(0, k)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) {
        const T left = along_x(i, j) - conj(along_x(j, i));
        const T right = conj(along_y(i, j)) - along_y(j, i);
        const T apart =
            j < i || is_complex<T> ? unless_tied(left - right, s[i] + s[j], i, j) : zero<T>();
        const T together = j < i ? unless_tied(left + right, s[j] - s[i], i, j) : T(gs[i]);
        inner(j, i) = conj(together - apart);
        inner(i, j) = together + apart;
      }
    }
    team.sync();

    if (length == k) {
      multiply(team, thin, inner, g_thin);
    } else {
      multiply(team, Adjoint<T>(gx.from(0, k)), thin, along_x.from(k, 0));
      leave_span(team, x, along_x, s, g_thin, [&](int j, R after, R before) {
        if (!close) return R(0) > R(0);
        const R gap = s[j] + s[j];
        const auto drop = ties.dropped(j, j, gap, bound, after, before);
        found = select(drop && ties.doubtful(j, j, gap, bound), R(1), found);
        return drop;
      });
      add_within_span(team, thin, inner, g_thin);
    }
    if (!close) return found;
    // A failed matrix, whose vectors are zero, has no tie.
    found = team.largest(found);
    return select(largest_entry(team, y) > R(0), found, R(0));
  }
};

}  // namespace tle
