// The executor of the libraries that run on the host: torch's thread pool.
#include <torch/csrc/stable/ops.h>

#include "bindings/tensors.h"

namespace tle {

void with_executor(const Tensor&, const std::function<void(const Executor&)>& use) {
  Executor executor;
  executor.parallel_for = [](int64_t count, int64_t grain, Executor::Task task, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
  };
  use(executor);
}

}  // namespace tle
