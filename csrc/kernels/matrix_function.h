// V f(L) V^H, exactly Hermitian, from V, L and the exponent of a power, which is the function
// unless an option names another. A power needs the lower triangle of the matrix too.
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
  static constexpr Signature signature{"(n,n), real(n), real(), (n,n) -> (n,n), info",
                                       "sqrt log exp"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kSqrt = signature.flag("sqrt"), kLog = signature.flag("log"),
                       kExp = signature.flag("exp");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, scaled{memory, p.n, p.n}, x{memory, p.n, p.n};
  Vector<R> values{memory, p.n}, exponent{memory, 1};

  constexpr MatrixFunction(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, exponent, x, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const ScalarFunction<R> f(p.has(kSqrt), p.has(kLog), p.has(kExp), exponent[0]);
    const R rounding = tie_tolerance(values);
    Mask<R> decomposed = R(0) == R(0), defined = decomposed;
    TLE_UNROLL for (int i = 0; i < p.n; ++i) {
      decomposed = decomposed && values[i] == values[i];
      defined = defined && f.is_defined(values[i], rounding);
    }
    if (p.n > 0 && any(f.argument(values[0]) > values[0])) {
      defined = defined && !has_negative_direction(team, f, v, values, x);
    }
    team.sync();
    assign(team, values.as_column(), [&](int i, int) { return f(f.argument(values[i])); });
    assign(team, scaled, [&](int i, int j) { return v(i, j) * values[j]; });
    multiply(team, scaled, Adjoint<T>(v), x);
    mirror_lower(team, x);
    return info_of(decomposed, select(defined, R(0), R(kInfoOutsideDomain)));
  }

  // Whether a value that f would take as zero is negative beyond doubt. Its vector's Rayleigh
  // quotient gets from each coordinate no more noise than the rounding of the variance there, and
  // none from a coordinate to which it is not coupled.
  template <class Team>
  static TLE_RARE Mask<R> has_negative_direction(Team team, ScalarFunction<R> f, Matrix<T> v,
                                                 Vector<R> values, Matrix<T> a) {
    const int n = a.rows;
    mirror_lower(team, a);
    R found = 0;
    TLE_UNROLL for (int j : team.share(0, n)) {
      const auto negative = f.argument(values[j]) > values[j];
      if (!any(negative)) continue;
      R quotient = 0, noise = 0;
      TLE_UNROLL for (int i = 0; i < n; ++i) {
        T image = zero<T>();
        R terms = 0;
        TLE_UNROLL for (int k = 0; k < n; ++k) {
          image = plus_product(image, a(i, k), v(k, j));
          terms = terms + abs1(a(i, k)) * abs1(v(k, j));
        }
        quotient = quotient + real(conj(v(i, j)) * image);
        noise = noise + min(max(real(a(i, i)), R(0)) * tie_ratio<R>(n), terms * R(64));
      }
      found = select(negative && quotient < -noise, R(1), found);
    }
    found = team.largest(found);
    team.sync();
    return found > R(0);
  }
};

}  // namespace tle
