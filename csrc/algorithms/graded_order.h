// The order of the coordinates in which the QR iteration keeps the small eigenvalues of a graded
// matrix: from large to small. Only coordinates that depend on each other are sorted together. The
// blocks that they form are put in a triangle, where none gets the rounding of another.
#pragma once

#include "algorithms/order.h"

namespace tle {

// Whether the sizes of the coordinates differ enough for their order to matter.
template <class R>
TLE_FN Mask<R> are_graded(Vector<R> sizes) {
  R least = Limits<R>::max;
  TLE_UNROLL for (int i = 0; i < sizes.size; ++i) least = min(least, sizes[i]);
  return least * R(16) < largest_of(sizes);
}

// Plans the swaps that put a's coordinates in the reverse of that order, in the lanes that are
// wanted. `reach` and `blocks` are scratch. It is serial.
template <class T, class R = Real<T>>
TLE_RARE void plan_graded_order(Matrix<T> a, Vector<R> sizes, Mask<R> wanted, Matrix<R> reach,
                                Vector<R> blocks, Vector<R> swaps) {
  const int n = a.rows;
  // The transitive closure of the pattern (Warshall, "A theorem on Boolean matrices", 1962).
  assign(Solo(), reach,
         [&](int i, int j) { return i == j ? R(1) : select(is_zero(a(i, j)), R(0), R(1)); });
  TLE_UNROLL for (int k = 0; k < n; ++k) {
    TLE_UNROLL for (int i = 0; i < n; ++i) {
      TLE_UNROLL for (int j = 0; j < n; ++j) {
        reach(i, j) = max(reach(i, j), reach(i, k) * reach(k, j));
      }
    }
  }
  // A block is known by how many coordinates it reaches, and then by one of its own.
  TLE_UNROLL for (int i = 0; i < n; ++i) {
    R count = 0, member = 0;
    TLE_UNROLL for (int j = 0; j < n; ++j) {
      count = count + reach(i, j);
      member = max(member, reach(i, j) * reach(j, i) * R(j));
    }
    blocks[i] = count * R(n) + member;
  }
  plan_sort(Solo(), swaps, [&](int i, int j) {
    const auto earlier = blocks[i] < blocks[j] || (blocks[i] == blocks[j] && sizes[i] < sizes[j]);
    return wanted && earlier;
  });
}

}  // namespace tle
