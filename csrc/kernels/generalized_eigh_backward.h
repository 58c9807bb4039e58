// The vjp of torch_linalg_ext/_ops/generalized_eigh.py in one pass, given V, the values, the
// diagonals of A and B, and the cotangents. `info` reports a failed phase check, and the integer
// that a warning of ties is due.
#pragma once

#include "algorithms/hermitian_turns.h"
#include "algorithms/phase.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/ties.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct GeneralizedEighBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(n,n), real(n), (n), (n), (n,n), real(n) -> (n,n), (n,n), int() ?report_ties, info",
      "check_phase report_ties with_values"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  static constexpr int kWithValues = signature.flag("with_values");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, ga{memory, p.n, p.n}, gb{memory, p.n, p.n};
  Vector<T> a_diagonal{memory, p.n}, b_diagonal{memory, p.n};
  Vector<R> values{memory, p.n}, g_values{memory, p.n}, due{memory, 1};
  Vector<R> noise{memory, p.n}, row_norms{memory, p.n};
  Ties<R> ties{memory, p.n, p.n};
  Matrix<R> terms{memory, p.n, p.n};
  ClusterFits<R> fits{memory, p.n};

  constexpr GeneralizedEighBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {v, values, a_diagonal, b_diagonal, g, g_values, ga, gb, due};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto depends = keep_pivots_real(team, v, g, is_complex<T> ? unit_excess() : R(0),
                                          [&](int j) { return imag(dot(v.col(j), g.col(j))); });
    multiply(team, Adjoint<T>(v), g, ga);
    assign(team, gb, [&](int i, int j) { return (ga(i, j) + conj(ga(j, i))) * R(-0.25); });
    const Turns<T, R> turns{ga, terms, values, g_values, ties.tolerance, measure_noise(team)};
    const bool any_near = any(has_close_neighbours(values, turns.reach));
    if (any_near) {
      measure_ties(team);
      turns.measure_terms(team, [&](int i, int j) {
        return size_of_terms(v.col(i), g.col(j), sqrt(squared_norm(v.col(i).as_column())));
      });
    }
    const R found = hermitian_turns(team, turns, fits, any_near, p.has(kWithValues));
    report_unless_failed(team, any_near, found, v, due);
    assign(team, gb, [&](int i, int j) {
      return minus_product(gb(i, j), values[i] * R(0.5) + values[j] * R(0.5), ga(i, j));
    });
    from_basis(team, ga);
    from_basis(team, gb);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }

  // What the cotangent's squared norm would gain if the vectors had unit length.
  TLE_FN R unit_excess() const {
    R sum = 0;
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      sum = sum + max(squared_norm(v.col(j).as_column()) - R(1), R(0)) *
                      squared_norm(g.col(j).as_column());
    }
    return sum;
  }

  // Sets the rounding that A and B leave in each value. Returns the gap within which two are near.
  template <class Team>
  TLE_FN R measure_noise(Team team) const {
    assign(team, noise.as_column(), [&](int i, int) {
      R of_a = 0, of_b = 0;
      TLE_UNROLL for (int k = 0; k < p.n; ++k) {
        of_a = of_a + abs(real(a_diagonal[k])) * abs2(v(k, i));
        of_b = of_b + real(b_diagonal[k]) * abs2(v(k, i));
      }
      return (of_a + abs(values[i]) * of_b) * R(2 * Limits<R>::ulp);
    });
    return max(near_gap(values), R(2) * largest_modulus(noise));
  }

  template <class Team>
  TLE_FN void measure_ties(Team team) const {
    assign(team, row_norms.as_column(),
           [&](int k, int) { return nonzero(squared_norm(v.row(k).as_column())); });
    ties.measure(team, values, [&](int k, int i) { return abs2(v(k, i)) / row_norms[k]; });
    assign(team, ties.tolerance.as_column(),
           [&](int i, int) { return max(ties.tolerance[i], noise[i]); });
  }

  // x <- V x V^H, exactly Hermitian.
  template <class Team>
  TLE_FN void from_basis(Team team, Matrix<T> x) const {
    multiply(team, v, x, g);
    multiply(team, g, Adjoint<T>(v), x);
    mirror_lower(team, x);
  }
};

}  // namespace tle
