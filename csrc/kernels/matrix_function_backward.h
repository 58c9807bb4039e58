// The derivative of kernels/matrix_function.h in the direction of its last input. That map is
// self-adjoint, so this is also the backward pass.
#pragma once

#include "algorithms/scalar_function.h"
#include "algorithms/ties.h"
#include "algorithms/weighting.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct MatrixFunctionBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n), real(), (n,n) -> (n,n)", "sqrt log exp"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kSqrt = signature.flag("sqrt"), kLog = signature.flag("log"),
                       kExp = signature.flag("exp");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, images{memory, p.n}, exponent{memory, 1};

  constexpr MatrixFunctionBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, exponent, g, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const ScalarFunction<R> f(p.has(kSqrt), p.has(kLog), p.has(kExp), exponent[0]);
    assign(team, values.as_column(), [&](int i, int) { return f.argument(values[i]); });
    if (f.kind == f.kSqrt || f.kind == f.kPower) clear_noise(team, f.p > R(0) && f.p < R(1));
    assign(team, images.as_column(), [&](int i, int) { return f(values[i], true); });
    weigh_in_basis(team, v, g, work, [&](int i, int j) {
      const auto is_first = values[i] >= values[j];
      const auto first = [&](Vector<R> x) { return select(is_first, x[i], x[j]); };
      const auto second = [&](Vector<R> x) { return select(is_first, x[j], x[i]); };
      return f.divided_difference(first(values), second(values), first(images), second(images));
    });
    return R(0);
  }

  // Rounding leaves half of the zeros positive. A root's slope there would drown the rest of the
  // gradient in rounding, so a value within its own error is zero. That may upset the order.
  template <class Team>
  TLE_FN void clear_noise(Team team, Mask<R> is_root) const {
    const R share = tie_ratio<R>(p.n) * R(0.25);
    bool is_small = false;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      is_small |= any(is_root && values[i] > R(0) && values[i] < share * values[p.n - 1]);
    }
    team.sync();
    if (!is_small) return;
    assign(team, images.as_column(), [&](int r, int) {
      R diagonal = 0;
      TLE_UNROLL for (int k = 0; k < p.n; ++k) diagonal = diagonal + abs2(v(r, k)) * values[k];
      return diagonal;
    });
    assign(team, values.as_column(), [&](int i, int) {
      R level = 0;
      TLE_UNROLL for (int r = 0; r < p.n; ++r) level = level + abs2(v(r, i)) * images[r];
      return select(is_root && values[i] < share * level, R(0), values[i]);
    });
  }
};

}  // namespace tle
