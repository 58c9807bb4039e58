// The eigenvalues and right eigenvectors of a general matrix.
#pragma once

#include "algorithms/balance.h"
#include "algorithms/eigenvalue_order.h"
#include "algorithms/eigenvectors.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Eig {
  using R = Real<T>;
  using C = Complex<R>;
  static constexpr Signature signature{"(n,n) -> complex(n), complex(n,n) ?vectors, info",
                                       "vectors"};
  static constexpr Family family = Family::kSchur;
  static constexpr int kVectors = signature.flag("vectors");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};
  Schur<T> schur{memory, p.n};
  Matrix<C> t = complex_twin(schur.h), v = complex_twin(schur.z);
  Vector<C> values{memory, p.n}, tops{memory, p.n};
  Vector<R> isolating{memory, p.n}, balance{memory, p.n};
  Vector<R> weights{memory, p.n}, noise{memory, p.n};
  EigenvalueOrder<T> order{memory, p.n};

  constexpr Eig(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, values, v}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const Normalized<R> input = normalize(team, a);
    if (team.leader()) {
      isolate_eigenvalues(a, isolating);
      find_balance(a, schur.h, balance);
    }
    team.sync();

    // Balancing rescues the eigenvalues of a badly scaled matrix, but can ruin the residual of a
    // graded one. So a balanced result is checked, and computed again unbalanced if it fails.
    Mask<R> open;
    for (bool checking = true;; checking = false) {
      Mask<R> balanced = R(0) > R(0);
      TLE_UNROLL for (int i = 0; i < p.n; ++i) balanced = balanced || balance[i] != R(1);
      checking = checking && any(balanced);
      open = solve_balanced(team, checking || p.has(kVectors));
      if (!checking) break;
      const Mask<R> spoiled = large_residual(team);
      const Mask<R> again = balanced && (open || spoiled);
      if (!any(again)) break;
      assign(team, balance.as_column(),
             [&](int i, int) { return select(again, R(1), balance[i]); });
    }

    if (p.has(kVectors)) finish_vectors(team);
    order.plan(team, values);
    permute_rows(team, values.as_column(), order.swaps);
    assign(team, values.as_column(), [&](int i, int) { return values[i] * input.scale.up; });
    if (p.has(kVectors)) permute_rows(team, v.transposed(), order.swaps);
    return info_of(input.finite, select(open, R(1), R(0)));
  }

  // Sets `values` and, if wanted, v, whose columns get a largest entry near 1.
  template <class Team>
  TLE_FN Mask<R> solve_balanced(Team team, bool vectors) const {
    assign(team, schur.h,
           [&](int i, int j) { return a(i, j) * (balance[j] * Scale<R>(balance[i]).down); });
    const Scale<R> scale = normalize(team, schur.h).scale;
    if (vectors) weigh_coordinates(team, schur.h, weights);
    const Mask<R> open = schur.solve(team, vectors);
    schur_eigenvalues(team, schur.h, values, tops);
    if (vectors) {
      if constexpr (!is_complex<T>) triangularize(team, schur.h, schur.z, tops, t, v);
      estimate_noise(team, v, weights, noise);
      schur_eigenvectors(team, t, values, noise, v);
      TLE_UNROLL for (int j : team.share(0, p.n)) {
        R largest = 0;
        TLE_UNROLL for (int i = 0; i < p.n; ++i) largest = max(largest, peak(v(i, j)) * balance[i]);
        const R down = Scale<R>(largest).down;
        TLE_UNROLL for (int i = 0; i < p.n; ++i) v(i, j) = v(i, j) * (balance[i] * down);
      }
      team.sync();
    }
    assign(team, values.as_column(), [&](int i, int) { return values[i] * scale.up; });
    return open;
  }

  // Whether some |A v - lambda v| exceeds 8 ulp |A| |v|, in 1-norms.
  template <class Team>
  TLE_FN Mask<R> large_residual(Team team) const {
    R norm = 0, worst = 0;
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      R column = 0, residual = 0, length = 0;
      TLE_UNROLL for (int i = 0; i < p.n; ++i) {
        C sum = -(v(i, j) * values[j]);
        TLE_UNROLL for (int k = 0; k < p.n; ++k) sum = plus_product(sum, a(i, k), v(k, j));
        column = column + abs1(a(i, j));
        residual = residual + abs1(sum);
        length = length + abs1(v(i, j));
      }
      norm = max(norm, column);
      worst = max_or_nan(worst, abs(residual / length));
    }
    norm = team.largest(norm);
    worst = team.largest(worst);
    team.sync();
    return !(worst <= R(8 * Limits<R>::ulp) * norm);
  }

  // Unit length and a real pivot. For a real matrix, exactly real vectors and exact pairs.
  template <class Team>
  TLE_FN void finish_vectors(Team team) const {
    unpermute_rows(team, v.upside_down(), isolating);
    TLE_UNROLL for (int j : team.share(0, p.n)) {
      const Vector<C> x = v.col(j);
      orient(x);
      R length = 0;
      TLE_UNROLL for (int i = 0; i < p.n; ++i) {
        if constexpr (!is_complex<T>) x[i].im = select(values[j].im == R(0), R(0), x[i].im);
        length = length + abs2(x[i]);
      }
      length = sqrt(length);
      TLE_UNROLL for (int i = 0; i < p.n; ++i) x[i] = x[i] / length;
    }
    team.sync();
    if constexpr (!is_complex<T>) {
      assign(team, v.from(0, 1), [&](int i, int j) {
        return select(values[j + 1].im < R(0), conj(v(i, j)), v(i, j + 1));
      });
    }
  }

  // The complex Schur form shares the memory of a complex matrix's own.
  constexpr Matrix<C> complex_twin(Matrix<T> matrix) const {
    if constexpr (is_complex<T>) {
      return matrix;
    } else {
      return {memory, matrix.rows, matrix.cols};
    }
  }
};

}  // namespace tle
