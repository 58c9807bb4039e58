// isclose and allclose on the GPU.
#include "cuda/compare.h"
#include "cuda/warp.h"

namespace tle {
namespace {

template <class E>
__global__ void __launch_bounds__(kCompareThreads)
    compare_kernel(const __grid_constant__ Comparison c) {
  for (int64_t first = int64_t(blockIdx.x) * kCompareBlock; first < c.batch.count;
       first += int64_t(gridDim.x) * kCompareBlock) {
    compare_elements<E>(c, first + threadIdx.x);
  }
}

}  // namespace

int pack_bytes() { return 0; }

void compare(const Comparison& c, const Executor& executor) {
  with_element_type(c.type, [&](auto element) {
    compare_kernel<decltype(element)><<<blocks_for(c.batch.count, kCompareBlock), kCompareThreads,
                                        0, cudaStream_t(executor.stream)>>>(c);
  });
  check_cuda(cudaGetLastError());
}

}  // namespace tle
