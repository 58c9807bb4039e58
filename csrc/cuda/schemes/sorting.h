// Sorting, for a team whose members have an item each.
#pragma once

#include "cuda/lockstep.h"

namespace tle {

// Where this member's item goes when the first `count` are sorted by ascending key. Equal items
// keep their order, and the other members keep their places.
template <class Warp, int N, class R>
TLE_FN int sorted_position(Lockstep<Warp, N> team, int count, R key) {
  if (team.rank >= count) key = Limits<R>::infinity;
  int position = 0;
  TLE_UNROLL for (int member = 0; member < N; ++member) {
    const R other = team.from(member, key);
    position += other < key || (other == key && member < team.rank);
  }
  return position;
}

}  // namespace tle
