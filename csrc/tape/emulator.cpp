// The GPU's segments of tapes, one thread after another on the host.
#include "tape/tape.h"
#include "tape/thread.h"

namespace tle::tape {
namespace {

template <class S>
void launch(const Segment& segment) {
  for (int64_t item = 0; item < segment.items; ++item) {
    execute(ThreadMachine<S>{static_cast<S*>(segment.registers) + item, segment.items},
            segment.code);
  }
}

void run_segment(const Segment& segment, const Executor&) {
  (segment.wide ? launch<double> : launch<float>)(segment);
}

}  // namespace

Runners runners() { return {nullptr, run_segment}; }

}  // namespace tle::tape
