// The determinant, or its sign and the logarithm of its modulus.
#pragma once

#include "algorithms/determinant.h"
#include "algorithms/elementary.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Det {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (), real() ?logarithm", "logarithm"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kSolve;
  static constexpr int kLogarithm = signature.flag("logarithm");
  Workspace<R>& memory;
  Problem p;
  ScaledLu<T> lu{memory, p.n};
  Vector<T> value{memory, 1};
  Vector<R> logarithm{memory, 1};

  constexpr Det(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {lu.a, value, logarithm}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = lu.factor(team);
    if (team.leader()) {
      R exponent;
      const T fraction = lu.determinant(exponent);
      if (p.has(kLogarithm)) {
        const R size = modulus(fraction);
        value[0] = fraction / nonzero(size);
        logarithm[0] = select(size == R(0), R(-Limits<R>::infinity), log_of_scaled(size, exponent));
      } else {
        value[0] = times_power_of_two(fraction, exponent);
      }
    }
    team.sync();
    return info_of(finite, R(0));
  }
};

}  // namespace tle
