// A = V T W^H with T upper triangular and W^H V = I: the complex Schur form, from which functions
// of general matrices and Sylvester's equations start. V and W are one unitary matrix, with its
// rows scaled if A is `balanced`. With `beside_identity`, entries below 1 do not call for
// balancing. With `single`, the entries and the results have single precision, whatever the type.
// algorithms/small_eigenvalues.h explains `as_given`, and algorithms/schur_factor.h how T shows a
// failure.
#pragma once

#include "algorithms/balance.h"
#include "algorithms/eigenvectors.h"
#include "algorithms/graded_order.h"
#include "algorithms/norm_balance.h"
#include "algorithms/prepare.h"
#include "algorithms/small_eigenvalues.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct ComplexSchur {
  using R = Real<T>;
  using C = Complex<R>;
  static constexpr Signature signature{"(n,n) -> complex(n,n), complex(n,n), complex(n,n)",
                                       "balanced beside_identity as_given single"};
  static constexpr Family family = Family::kSchur;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kBalanced = signature.flag("balanced");
  static constexpr int kBesideIdentity = signature.flag("beside_identity");
  static constexpr int kAsGiven = signature.flag("as_given"), kSingle = signature.flag("single");
  Workspace<R>& memory;
  Problem p;
  Schur<T> schur{memory, p.n};
  Matrix<C> t = complex_twin(schur.h), v = complex_twin(schur.z), w = spare();
  Matrix<T> original = room_for_original();
  Matrix<C> scratch{memory, 3, p.n};
  Vector<C> values{memory, p.n}, tops = scratch.row(0);
  Vector<R> isolating{memory, p.n}, balance{memory, p.n}, levels{memory, p.n}, noise{memory, p.n};

  constexpr ComplexSchur(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {schur.h, t, v, w}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const Normalized<R> input = normalize(team, schur.h, kModerate<R>);
    if (team.leader()) rearrange(p.has(kBesideIdentity) ? input.scale.down : R(0));
    team.sync();
    const R center = remove_center(team, schur.h);
    const R up = normalize(team, schur.h, kModerate<R>).scale.up;
    find_levels(team, schur.h);
    assign(team, original, [&](int i, int j) { return schur.h(i, j); });

    const Mask<R> open = schur.solve(team, true);
    schur_eigenvalues(team, schur.h, values, tops);
    if constexpr (!is_complex<T>) {
      triangularize(team, schur.h, schur.z, tops, t, v);
      refine_blocks(team);
    }
    assign(team, noise.as_column(), [&](int k, int) { return noise_of(values[k], v.col(k)); });
    refine_small_eigenvalues(team, original, t, v, values, noise, scratch, center == R(0),
                             p.has(kAsGiven), ulp());
    assign(team, values.as_column(),
           [&](int k, int) { return without_noise(values[k] * up + center, noise[k] * up); });
    assign(team, t, [&](int i, int j) {
      const C below = i == p.n - 1 && j == 0 ? select(open, one<C>(), zero<C>()) : zero<C>();
      return i > j ? below : (i == j ? values[i] : t(i, j) * up) * input.scale.up;
    });

    assign(team, w, [&](int i, int j) { return v(i, j) * Scale<R>(balance[i]).down; });
    assign(team, v, [&](int i, int j) { return v(i, j) * balance[i]; });
    unpermute_rows(team, v.upside_down(), isolating);
    unpermute_rows(team, w.upside_down(), isolating);
    return info_of(input.finite, R(0));
  }

  TLE_OP bool is_single() const { return sizeof(Scalar<R>) == 4 || p.has(kSingle); }
  TLE_OP Scalar<R> ulp() const { return is_single() ? Scalar<R>(0x1p-23) : Limits<R>::ulp; }

  // Permutes the matrix towards a triangle that is graded downwards, and balances each coordinate
  // down to its own size or to `floor`.
  TLE_FN void rearrange(R floor) const {
    const Matrix<T> reversed = schur.h.reversed();
    const Matrix<R> sizes = levels.as_column().upside_down();
    R least = 1;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      isolating[i] = R(i), levels[i] = invariant_size(schur.h, i);
      TLE_UNROLL for (int j = 0; j < p.n; ++j) least = min(least, abs1(schur.h(i, j)));
    }
    const Mask<R> graded = are_graded(levels);
    if (any(least == R(0))) isolate_rows(reversed, isolating, select(graded, R(0), R(p.n)));
    if (any(graded)) {
      const Vector<R> swaps = balance;
      const Matrix<R> reach{v.base, v.offset, p.n, p.n, v.row_stride, v.col_stride};
      plan_graded_order(reversed, sizes.col(0), graded, reach, noise, swaps);
      permute_rows(Solo(), reversed, swaps);
      permute_rows(Solo(), reversed.transposed(), swaps);
      TLE_UNROLL for (int i = 0; i < p.n; ++i) isolating[i] = max(isolating[i], swaps[i]);
    }
    if (any(graded || least == R(0))) permute_rows(Solo(), sizes, isolating);
    TLE_UNROLL for (int i = 0; i < p.n; ++i) balance[i] = R(1), levels[i] = max(floor, levels[i]);
    if (p.has(kBalanced)) balance_above(schur.h, levels, balance, is_single());
  }

  // If a is near a real multiple of I, subtracts that and returns it. The iteration then resolves
  // what is left, such as the angle of a small rotation, relative to its own size.
  template <class Team>
  TLE_FN R remove_center(Team team, Matrix<T> a) const {
    const R corner = p.n > 0 ? real(a(0, 0)) : R(0);
    R distance = 0;
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      R sum = 0;
      TLE_UNROLL for (int j = 0; j < p.n; ++j) sum =
          sum + abs1(i == j ? a(i, j) - corner : a(i, j));
      distance = max(distance, sum);
    }
    const R center = select(R(2) * team.largest(distance) < abs(corner), corner, R(0));
    team.sync();
    TLE_UNROLL for (int i : team.share(0, p.n)) a(i, i) = a(i, i) - center;
    team.sync();
    return center;
  }

  // The entry between a conjugate pair, from a formula in which the block's mean does not appear.
  // At a rotation near pi, the logarithm divides its error by the pair's tiny gap.
  template <class Team>
  TLE_FN void refine_blocks(Team team) const {
    const Matrix<T> h = schur.h;
    TLE_UNROLL for (int k : team.share(0, p.n - 1)) {
      const R below = h(k + 1, k), down = Scale<R>(max(peak(tops[k]), abs(below))).down;
      const C c = conj(tops[k]) * down;
      const R s = below * down;
      const C entry = c * (c * h(k, k + 1) + s * (h(k + 1, k + 1) - h(k, k))) - below * s * s;
      t(k, k + 1) = select(is_zero(below), t(k, k + 1), entry / (abs2(c) + s * s));
    }
    team.sync();
  }

  // The size of the matrix at each coordinate, so that |q|^T |A| |q| is about the sum of the levels
  // times |q|^2. A heavier neighbour counts only by the ratio of their weights. That spares the
  // small values of a graded matrix, and leaves a small block its own size.
  template <class Team>
  TLE_FN void find_levels(Team team, Matrix<T> a) const {
    const Vector<R> weights = noise;
    weigh_coordinates(team, a, weights);
    assign(team, levels.as_column(), [&](int i, int) {
      R row = 0, col = 0;
      TLE_UNROLL for (int j = 0; j < p.n; ++j) {
        const R share = weights[i] / nonzero(max(weights[i], weights[j]));
        row = row + abs1(a(i, j)) * share, col = col + abs1(a(j, i)) * share;
      }
      return min(row, col);
    });
  }

  // The rounding in the eigenvalue of the Schur vector q: some ulps of its level. There is none if
  // the iteration never touched the vector.
  TLE_FN R noise_of(C value, Vector<C> q) const {
    R level = 0, support = 0;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      level = level + abs2(q[i]) * levels[i];
      support = select(is_zero(q[i]), support, support + R(1));
    }
    return select(support > R(1), max(level, peak(value)) * R(3 * ulp()), R(0));
  }

  // An eigenvalue that only rounding separates from the imaginary axis or the negative real one is
  // put there. Those are where functions have no value and equations no solution.
  static TLE_OP C without_noise(C value, R noise) {
    const R re = select(abs(value.re) <= noise, R(0), value.re);
    return {re, select(abs(value.im) <= noise && re <= R(0), R(0), value.im)};
  }

  // The complex Schur form shares the memory of a complex matrix's own.
  constexpr Matrix<C> complex_twin(Matrix<T> matrix) const {
    if constexpr (is_complex<T>) {
      return matrix;
    } else {
      return {memory, matrix.rows, matrix.cols};
    }
  }

  // A real matrix's own Schur form leaves room for a complex matrix.
  constexpr Matrix<C> spare() const {
    Workspace<R> again{memory.base, schur.h.offset};
    return {is_complex<T> ? memory : again, p.n, p.n};
  }

  // A complex matrix's copy borrows the memory of w, which is written last.
  constexpr Matrix<T> room_for_original() const {
    if constexpr (is_complex<T>) {
      return w;
    } else {
      return {memory, p.n, p.n};
    }
  }
};

}  // namespace tle
