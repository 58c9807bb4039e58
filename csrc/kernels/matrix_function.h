// V f(L) V^H, exactly Hermitian, from V, L and the exponent of a power, which is the function
// unless an option names another.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/scalar_function.h"
#include "algorithms/ties.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct MatrixFunction {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n), real() -> (n,n), info", "sqrt log exp"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kSqrt = signature.flag("sqrt"), kLog = signature.flag("log"),
                       kExp = signature.flag("exp");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, scaled{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, exponent{memory, 1};

  constexpr MatrixFunction(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, exponent, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const ScalarFunction<R> f(p.has(kSqrt), p.has(kLog), p.has(kExp), exponent[0]);
    const R rounding = tie_tolerance(values);
    Mask<R> decomposed = R(0) == R(0), defined = decomposed;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      decomposed = decomposed && values[i] == values[i];
      defined = defined && f.is_defined(values[i], rounding);
    }
    team.sync();
    assign(team, values.as_column(), [&](int i, int) { return f(f.argument(values[i])); });
    assign(team, scaled, [&](int i, int j) { return v(i, j) * values[j]; });
    multiply(team, scaled, Adjoint<T>(v), x);
    mirror_lower(team, x);
    return info_of(decomposed, select(defined, R(0), R(kInfoOutsideDomain)));
  }
};

}  // namespace tle
