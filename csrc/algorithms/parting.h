// Equal values are parted by rounding when a backward pass may follow.
// torch_linalg_ext/_formulas/parting.py is the same rule, and gives the reason for it.
#pragma once

#include "core/team.h"

namespace tle {

// Sorted values. Of equal ones, all but the outermost take the next number towards zero, unless
// that is 1.
template <class Team, class R>
TLE_FN void part_equal(Team team, Vector<R> values, bool ascending) {
  if (team.leader()) {
    Mask<R> equals_previous = R(0) > R(0);
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      const R x = values[i];
      const Mask<R> equals_next = i + 1 < values.size ? x == values[i + 1] : R(0) > R(0);
      const Mask<R> rises = ascending ? x > R(0) : R(0) > R(0);
      const Mask<R> moves = (rises && equals_next) || (!rises && equals_previous);
      values[i] = select(moves && x != R(1 + Limits<R>::ulp), x * R(1 - Limits<R>::ulp / 2), x);
      equals_previous = equals_next;
    }
  }
  team.sync();
}

// Complex values in any order. Each moves by two or four ulps, according to how many later ones
// equal it.
template <class Team, class R>
TLE_FN void part_equal(Team team, Vector<Complex<R>> values) {
  if (team.leader()) {
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      R steps = 0;
      TLE_UNROLL for (int j = i + 1; j < values.size; ++j) {
        const auto equal = values[i].re == values[j].re && values[i].im == values[j].im;
        steps = select(equal, select(steps == R(2), R(0), steps + R(1)), steps);
      }
      values[i] = values[i] * (R(1) - steps * R(2 * Limits<R>::ulp));
    }
  }
  team.sync();
}

}  // namespace tle
