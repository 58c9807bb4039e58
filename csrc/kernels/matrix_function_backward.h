// The vjp of torch_linalg_ext/_ops/matrix_functions.py in one pass.
#pragma once

#include "algorithms/elementary.h"
#include "algorithms/order.h"
#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct MatrixFunctionBackward {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), real(n), real(n), real(), (n,n) -> (n,n)",
                                       "log exp"};
  static constexpr Family family = Family::kSpectral;
  static constexpr int kLog = signature.flag("log"),
                       kExp = signature.flag("exp");  // with neither, the function is a power
  Workspace<R>& memory;
  Problem p;
  Matrix<T> v{memory, p.n, p.n}, g{memory, p.n, p.n}, work{memory, p.n, p.n};
  // `images` holds f at the eigenvalues; for a power f(x) / x, which is in range whenever f' is.
  Vector<R> values{memory, p.n}, images{memory, p.n}, exponent{memory, 1};

  constexpr MatrixFunctionBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {v, values, images, exponent, g, g}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    multiply(team, Adjoint<T>(v), g, work);
    multiply(team, work, v, g);
    const R tolerance = tie_tolerance(values);
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) {
        const T mean = (g(i, j) + conj(g(j, i))) * R(0.5);
        g(i, j) = select(is_zero(mean), mean, mean * divided_difference(i, j, tolerance));
        g(j, i) = conj(g(i, j));
      }
    }
    team.sync();
    multiply(team, v, g, work);
    multiply(team, work, Adjoint<T>(v), g);
    mirror_lower(team, g);
    return R(0);
  }

  // (f(a) - f(b)) / (a - b) for eigenvalues a >= b. The quotient itself serves where the two images
  // differ by a factor of e or more; closer than that it would cancel.
  TLE_FN R divided_difference(int i, int j, R tolerance) const {
    const R a = values[i], b = values[j], quotient = (images[i] - images[j]) / (a - b);
    if (p.has(kExp)) return select(a - b < R(1), images[i] * exp_quotient(b - a), quotient);

    const R ratio = b / a, log_ratio = log_of_scaled(ratio);
    const R log_quotient = select(ratio == R(1), R(1), log_ratio / (ratio - R(1)));
    const auto comparable = ratio >= R(Limits<R>::min) && ratio <= R(1 / Limits<R>::min) / 2;
    if (p.has(kLog)) return select(comparable, log_quotient / a, quotient);

    const R power = exponent[0], change = power * log_ratio;
    const R near = images[i] * (log_quotient * power * exp_quotient(change));
    const auto term = [&](int k) {
      return select(values[k] == R(0), R(0), images[k] * (values[k] / (a - b)));
    };
    const R of_power = select(comparable && abs(change) < R(1), near, term(i) - term(j));
    // Between two zeros the derivative is zero or, for a root, infinite and dropped.
    const auto root = power > R(0) && power < R(1);
    const auto vanishes = max(abs(a), abs(b)) <= select(root, tolerance, R(0));
    return select(power == R(0) || power == R(1), power, select(vanishes, R(0), of_power));
  }
};

}  // namespace tle
