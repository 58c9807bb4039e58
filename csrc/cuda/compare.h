// One GPU thread's share of isclose or allclose. The emulator runs this same source on the host.
#pragma once

#include "compare/comparison.h"

namespace tle {

inline constexpr int kCompareThreads = 256;
inline constexpr int kComparePerThread = 4;  // loads in flight, to cover the memory's latency
inline constexpr int kCompareBlock = kCompareThreads * kComparePerThread;

template <class E>
TLE_FN E element_of(const Strided& tensor, const Batch& batch, int64_t index) {
  return static_cast<const E*>(tensor.data)[tensor.offset(batch, index)];
}

// Compares elements first, first + kCompareThreads, and so on.
template <class E>
TLE_FN void compare_elements(const Comparison& c, int64_t first) {
  using S = Tolerance<E>;
  E a[kComparePerThread], b[kComparePerThread];
  TLE_UNROLL for (int k = 0; k < kComparePerThread; ++k) {
    const int64_t index = first + k * kCompareThreads;
    if (index >= c.batch.count) break;
    a[k] = element_of<E>(c.a, c.batch, index);
    b[k] = element_of<E>(c.b, c.batch, index);
  }
  TLE_UNROLL for (int k = 0; k < kComparePerThread; ++k) {
    const int64_t index = first + k * kCompareThreads;
    if (index >= c.batch.count) break;
    const S rtol = c.rtols.data ? element_of<S>(c.rtols, c.batch, index) : S(c.rtol);
    const S atol = c.rtols.data ? element_of<S>(c.atols, c.batch, index) : S(c.atol);
    const bool close = is_close(c.left(a[k]), b[k], rtol, atol, c.equal_nan);
    if (!c.reduce) {
      c.result[index] = close;
    } else if (!close) {
      *c.result = false;  // every thread that writes here writes the same
    }
  }
}

#ifdef __CUDACC__
// The body of the generated kernel.
template <class E>
TLE_FN void compare_all(const Comparison& c) {
  for (int64_t first = int64_t(blockIdx.x) * kCompareBlock; first < c.batch.count;
       first += int64_t(gridDim.x) * kCompareBlock) {
    compare_elements<E>(c, first + threadIdx.x);
  }
}
#endif

}  // namespace tle
