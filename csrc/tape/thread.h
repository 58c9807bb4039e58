// One GPU thread's share of a segment of a tape. The emulator runs this same source on the host.
#pragma once

#include "tape/interpreter.h"

namespace tle::tape {

// Each register is a row of global memory with a column for each item, so a warp's reads coalesce.
template <class S>
struct ThreadMachine {
  using Lane = S;
  static constexpr int planes = 1, accumulators = 32;
  S* column;
  int64_t items;

  TLE_FN S* at(int32_t index) const { return column + index * items; }

  template <Opcode op>
  static TLE_FN S function(S x, S y) {
    return scalar_function<op>(x, y);
  }

  // A segment has no calls: kernels are launched between segments.
  TLE_FN void call(int32_t, const int32_t*) const {}
};

}  // namespace tle::tape
