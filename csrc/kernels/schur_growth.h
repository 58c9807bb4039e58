// How near to singular the equation of schur_sylvester.h is: the largest entry of its solution for
// a right-hand side with no pattern, of the size of the coefficients. It is zero where no pivot is
// small enough to ask. The `info` is 1 if it is as large as a pivot of kSuspectUlps would make it.
#pragma once

#include "kernels/schur_sylvester.h"

namespace tle {

template <class T>
struct SchurGrowth {
  using R = Real<T>;
  static constexpr Signature signature{"(m,m), (n,n) -> real(), info",
                                       SchurSylvester<T>::signature.options};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kSuspectUlps = 256;
  Workspace<R>& memory;
  Problem p;
  SchurSylvester<T> equation{memory, p};
  Vector<R> growth{memory, 1};

  constexpr SchurGrowth(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {equation.a, equation.b, growth}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const bool discrete = p.has(SchurSylvester<T>::kDiscrete);
    const R a = largest_entry(team, equation.a), b = largest_entry(team, equation.b);
    const R size = discrete ? max(a * b, R(1)) : max(a, b);
    const auto asked = equation.sylvester.has_pivot_within(team, equation.a, equation.b, discrete,
                                                           [&](T, T) { return size * R(0.125); });
    R largest = 0;
    if (any(asked)) {
      assign(team, equation.y, [&](int i, int j) {
        const R re = 1 + 1 / Scalar<R>(2 + i + 3 * j) - (i + j) % 3;
        if constexpr (is_complex<T>) {
          return T(re, R((i + 2 * j) % 4 - Scalar<R>(1.4))) * size;
        } else {
          return re * size;
        }
      });
      equation.run(team);
      largest = largest_entry(team, equation.y);
    }
    assign(team, growth.as_column(), [&](int, int) { return select(asked, largest, R(0)); });
    return select(asked && largest > R(1 / (kSuspectUlps * Limits<R>::ulp)), R(1), R(0));
  }
};

}  // namespace tle
