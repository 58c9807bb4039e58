// Segments of tapes on the GPU, a thread for each item.
#include "cuda/warp.h"
#include "tape/tape.h"
#include "tape/thread.h"

namespace tle::tape {
namespace {

constexpr int kBlockThreads = 128;

template <class S>
__global__ void __launch_bounds__(kBlockThreads)
    segment_kernel(const int32_t* code, S* registers, int64_t items) {
  for (int64_t item = int64_t(blockIdx.x) * kBlockThreads + threadIdx.x; item < items;
       item += int64_t(gridDim.x) * kBlockThreads) {
    execute(ThreadMachine<S>{registers + item, items}, code);
  }
}

template <class S>
void launch(const Segment& segment, const Executor& executor) {
  segment_kernel<S><<<blocks_for(segment.items, kBlockThreads), kBlockThreads, 0,
                      cudaStream_t(executor.stream)>>>(
      segment.code, static_cast<S*>(segment.registers), segment.items);
  check_cuda(cudaGetLastError());
}

void run_segment(const Segment& segment, const Executor& executor) {
  (segment.wide ? launch<double> : launch<float>)(segment, executor);
}

}  // namespace

Runners runners() { return {nullptr, run_segment}; }

}  // namespace tle::tape
