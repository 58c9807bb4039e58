// SampledFunction.first of torch_linalg_ext/_formulas/sampled_function.py in one pass: a function's
// divided differences, from real points and its values, slopes and curvatures there.
#pragma once

#include "core/kernel.h"
#include "core/team.h"

namespace tle {

template <class T>
struct SampledDifferences {
  using R = Real<T>;
  static constexpr Signature signature{"(n), real(n), real(n), real(n) -> real(n,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  Vector<T> points{memory, p.n};
  Vector<R> values{memory, p.n}, slopes{memory, p.n}, curvatures{memory, p.n};
  Matrix<R> differences{memory, p.n, p.n};

  constexpr SampledDifferences(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {points, values, slopes, curvatures, differences}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto bend = [&](int i) { return select(is_finite(curvatures[i]), curvatures[i], R(0)); };
    const auto rounding = [&](int i) {
      return (abs(values[i]) + abs(real(points[i]) * slopes[i])) * R(Limits<R>::ulp);
    };
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      TLE_UNROLL for (int j = 0; j <= i; ++j) {
        const R gap = real(points[i]) - real(points[j]), quotient = (values[i] - values[j]) / gap;
        const R mean = slopes[i] * R(0.5) + slopes[j] * R(0.5) - (bend(i) - bend(j)) * gap / R(12);
        const auto agrees = abs(mean - quotient) <= (rounding(i) + rounding(j)) / abs(gap);
        differences(j, i) = differences(i, j) = select(gap == R(0) || agrees, mean, quotient);
      }
    }
    team.sync();
    return R(0);
  }
};

}  // namespace tle
