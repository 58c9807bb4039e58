// A matrix whose cotangent is all zero gets a zero gradient, whatever else the formula gives.
#pragma once

#include "algorithms/prepare.h"

namespace tle {

template <class Team, class T>
TLE_FN Mask<Real<T>> is_unused(Team team, Matrix<T> cotangent) {
  return largest_entry(team, cotangent) == Real<T>(0);
}

template <class Team, class T>
TLE_FN void clear_where(Team team, Mask<Real<T>> unused, Matrix<T> gradient) {
  if (!anywhere(team, unused)) return;
  assign(team, gradient, [&](int i, int j) { return select(unused, zero<T>(), gradient(i, j)); });
}

}  // namespace tle
