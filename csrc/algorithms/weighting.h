// The derivative of a function of a Hermitian matrix, which acts entrywise in its eigenbasis.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"

namespace tle {

// g <- V (W * (V^H G V)) V^H for the Hermitian part G of g, where weight(i, j) is W's entry for
// i >= j. A zero entry stays zero, even at an infinite weight.
template <class Team, class T, class Weight>
TLE_FN void weigh_in_basis(Team team, Matrix<T> v, Matrix<T> g, Matrix<T> work, Weight weight) {
  multiply(team, Adjoint<T>(v), g, work);
  multiply(team, work, v, g);
  TLE_UNROLL for (int i : team.share(0, g.rows)) {
    TLE_UNROLL for (int j = 0; j <= i; ++j) {
      const T mean = (g(i, j) + conj(g(j, i))) * Real<T>(0.5);
      g(i, j) = select(is_zero(mean), mean, mean * weight(i, j));
      g(j, i) = conj(g(i, j));
    }
  }
  team.sync();
  multiply(team, v, g, work);
  multiply(team, work, Adjoint<T>(v), g);
  mirror_lower(team, g);
}

}  // namespace tle
