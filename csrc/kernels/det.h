// The determinant, or its sign and the logarithm of its modulus.
#pragma once

#include "algorithms/elementary.h"
#include "algorithms/lu.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Det {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (), real() ?logarithm", "logarithm"};
  static constexpr Family family = Family::kDirect;
  static constexpr int kLogarithm = signature.flag("logarithm");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};
  Vector<T> value{memory, 1};
  Vector<R> logarithm{memory, 1}, swaps{memory, p.n};

  constexpr Det(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, value, logarithm}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    lu_factor(team, a, swaps);
    if (team.leader()) multiply_pivots();
    team.sync();
    return info_of(finite, R(0));
  }

  // The exponent is kept apart, so that only a determinant that is itself out of range overflows.
  TLE_FN void multiply_pivots() const {
    T fraction = T(permutation_sign(swaps));
    R exponent = 0;
    const auto split = [&](T x) {
      const Scale<R> scale(peak(x));
      exponent = exponent + scale.exponent();
      return x * scale.down;
    };
    TLE_UNROLL for (int k = 0; k < p.n; ++k) {
      fraction = fraction * split(a(k, k));
      if (k % 4 == 3) fraction = split(fraction);  // four subnormal pivots cannot underflow it
    }
    if (p.has(kLogarithm)) {
      const R size = modulus(fraction);
      value[0] = fraction / nonzero(size);
      logarithm[0] = select(size == R(0), R(-Limits<R>::infinity), log_of_scaled(size, exponent));
    } else {
      const R limit = Limits<R>::bias - 1;
      const R first = min(max(exponent, -limit), limit);
      const R second = min(max(exponent - first, -limit), limit);
      value[0] = fraction * power_of_two(second) * power_of_two(first);
    }
  }
};

}  // namespace tle
