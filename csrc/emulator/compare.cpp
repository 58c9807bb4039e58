// The GPU's isclose and allclose, one thread after another on the host.
#include "cuda/compare.h"

namespace tle {

int pack_bytes() { return 0; }

void compare(const Comparison& c, const Executor&) {
  with_element_type(c.type, [&](auto element) {
    for (int64_t first = 0; first < c.batch.count; first += kCompareBlock) {
      for (int thread = 0; thread < kCompareThreads; ++thread) {
        compare_elements<decltype(element)>(c, first + thread);
      }
    }
  });
}

}  // namespace tle
