// isclose and allclose on the CPU: one pass, in blocks that the compiler vectorizes.
#include <algorithm>
#include <atomic>

#include "compare/comparison.h"
#include "core/launch.h"

namespace tle {
namespace {

constexpr int kBlock = 1024;
constexpr int64_t kGrain = 32768;  // elements, as in ATen

// A block of adjacent elements: the tensor's own if it has one there, else copied into `buffer`.
template <class E>
const E* block_of(const Strided& tensor, const Batch& batch, int64_t first, int count, E* buffer) {
  const E* const data = static_cast<const E*>(tensor.data);
  const int64_t stride = tensor.batch_strides[0];
  for (int done = 0; done < count;) {
    const int64_t index = first + done;
    const int64_t left_in_row = tensor.linear ? count : batch.sizes[0] - index % batch.sizes[0];
    const int length = int(std::min<int64_t>(count - done, left_in_row));
    const E* const source = data + tensor.offset(batch, index);
    if (stride == 1 && length == count) return source;
    if (stride == 0) {
      std::fill_n(buffer + done, length, *source);
    } else {
      for (int i = 0; i < length; ++i) buffer[done + i] = source[i * stride];
    }
    done += length;
  }
  return buffer;
}

template <class E, class Tolerances>
void compare_block(const Comparison c, const E* a, const E* b, Tolerances rtol, Tolerances atol,
                   int count, uint8_t* __restrict close) {
  for (int i = 0; i < count; ++i)
    close[i] = is_close(c.left(a[i]), b[i], rtol[i], atol[i], c.equal_nan);
}

template <class S>
struct Constant {
  S value;
  S operator[](int) const { return value; }
};

template <class E>
void compare_all(const Comparison& c, const Executor& executor) {
  using S = Tolerance<E>;
  std::atomic<bool> mismatch = false;
  executor.for_ranges(c.batch.count, kGrain, [&](int64_t begin, int64_t end) {
    E left[kBlock], right[kBlock];
    S rtols[kBlock], atols[kBlock];
    uint8_t answers[kBlock];
    for (int64_t first = begin; first < end && !mismatch; first += kBlock) {
      const int count = int(std::min<int64_t>(kBlock, end - first));
      const E* a = block_of(c.a, c.batch, first, count, left);
      const E* b = block_of(c.b, c.batch, first, count, right);
      uint8_t* close = c.reduce ? answers : reinterpret_cast<uint8_t*>(c.result) + first;
      if (c.rtols.data) {
        compare_block(c, a, b, block_of(c.rtols, c.batch, first, count, rtols),
                      block_of(c.atols, c.batch, first, count, atols), count, close);
      } else {
        compare_block(c, a, b, Constant<S>{S(c.rtol)}, Constant<S>{S(c.atol)}, count, close);
      }
      if (c.reduce && memchr(answers, 0, count)) mismatch = true;
    }
  });
  if (mismatch) *c.result = false;
}

}  // namespace

void compare(const Comparison& comparison, const Executor& executor) {
  with_element_type(comparison.type,
                    [&](auto element) { compare_all<decltype(element)>(comparison, executor); });
}

}  // namespace tle
