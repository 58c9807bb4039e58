// What the kernels that take a triangular Schur factor know of it. kernels/complex_schur.h makes
// it.
#pragma once

#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

// The `info` of the decomposition that gave t. It is NaN if the matrix was not finite, and has a
// number in its lower left corner if the iteration did not converge.
template <class Team, class T>
TLE_FN Real<T> schur_info(Team team, Matrix<T> t) {
  using R = Real<T>;
  const R code = t.rows > 1 ? select(is_zero(t(t.rows - 1, 0)), R(0), R(1)) : R(0);
  return info_of(is_finite(largest_entry(team, t)), code);
}

// The first of two codes that is not zero.
template <class R>
TLE_OP R first_code(R code, R later) {
  return select(code == R(0), later, code);
}

}  // namespace tle
