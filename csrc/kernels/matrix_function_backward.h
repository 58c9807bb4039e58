// The derivative of kernels/matrix_function.h in the direction of its last input. That map is
// self-adjoint, so this is also the backward pass.
#pragma once

#include "algorithms/scalar_function.h"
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
    assign(team, images.as_column(), [&](int i, int) { return f(values[i], true); });
    weigh_in_basis(team, v, g, work, [&](int i, int j) {
      return f.divided_difference(values[i], values[j], images[i], images[j]);
    });
    return R(0);
  }
};

}  // namespace tle
