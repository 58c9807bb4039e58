// The eigenvalues and right eigenvectors of a general matrix. The `tap` is zero, and is there for
// its cotangent (torch_linalg_ext/_formulas/taps.py).
#pragma once

#include "algorithms/balance.h"
#include "algorithms/eigenvalue_order.h"
#include "algorithms/eigenvectors.h"
#include "algorithms/inverse_iteration.h"
#include "algorithms/parting.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Eig {
  using R = Real<T>;
  using C = Complex<R>;
  static constexpr Signature signature{
      "(n,n) -> complex(n), complex(n,n) ?vectors, complex(n,n) ?tap, info",
      "vectors no_sweeps parted tap"};
  static constexpr Family family = Family::kSchur;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kVectors = signature.flag("vectors"), kTap = signature.flag("tap");
  static constexpr int kNoSweeps = signature.flag("no_sweeps"), kParted = signature.flag("parted");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};
  Schur<T> schur{memory, p.n};
  Matrix<C> t = complex_twin(schur.h), v = complex_twin(schur.z);
  Vector<C> values{memory, p.n}, tops{memory, p.n};
  Balance<T> balance{memory, p.n};
  Vector<R> weights{memory, p.n}, noise{memory, p.n};
  EigenvalueOrder<T> order{memory, p.n};

  constexpr Eig(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, values, v, t}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    // Balancing comes before the scaling that would lose the small entries.
    const Normalized<R> input = normalize(team, a, Balance<T>::kLargest);
    const Mask<R> scaled = balance.apply(team, a, schur.h);
    const Scale<R> scale = normalize(team, schur.h, kModerate<R>).scale;

    const bool vectors = p.has(kVectors);
    if (vectors) weigh_coordinates(team, schur.h, weights);
    const Mask<R> open =
        schur.solve(team, vectors, p.has(kNoSweeps) ? Effort::kNone : Effort::kFull);
    schur_eigenvalues(team, schur.h, values, tops);
    if (vectors) {
      if constexpr (!is_complex<T>) {
        separate_tied_pairs(team, schur.h, schur.z, weights, tops);
        triangularize(team, schur.h, schur.z, tops, t, v);
      }
      estimate_noise(team, v, weights, noise);
      schur_eigenvectors(team, t, values, noise, v);
    }
    assign(team, values.as_column(), [&](int i, int) { return values[i] * scale.up; });
    if (vectors) {
      balance.unscale(team, v, scaled);
      if (any(scaled)) repair_vectors(team, a, values, v, scaled, {t, tops, order.swaps});
      if (p.has(kParted)) stir_general<T>(team, values, v, noise);
      finish_vectors(team);
    }

    order.plan(team, values);
    permute_rows(team, values.as_column(), order.swaps);
    assign(team, values.as_column(), [&](int i, int) { return values[i] * input.scale.up; });
    if (p.has(kParted)) part_equal(team, values);
    if (vectors) permute_rows(team, v.transposed(), order.swaps);
    if (p.has(kTap)) assign(team, t, [](int, int) { return zero<C>(); });
    return info_of(input.finite, select(open, R(1), R(0)));
  }

  // Unit length and a real pivot. For a real matrix, exactly real vectors and exact pairs.
  template <class Team>
  TLE_FN void finish_vectors(Team team) const {
    balance.unpermute(team, v);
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
