// What differs between our libraries: the namespace of their ops (TLE_NAMESPACE), and whether they
// run on torch's CPU threads or, with USE_CUDA, on its current stream.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "bindings/ops.h"

namespace tle {

#ifdef USE_CUDA
#define TLE_DISPATCH_KEY CUDA

void with_executor(const Tensor& tensor, const std::function<void(const Executor&)>& use) {
  const torch::stable::accelerator::DeviceGuard guard(tensor.get_device_index());
  Executor executor;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &executor.stream));
  use(executor);
}
#else
#define TLE_DISPATCH_KEY CPU

void with_executor(const Tensor&, const std::function<void(const Executor&)>& use) {
  Executor executor;
  executor.parallel_for = [](int64_t count, int64_t grain, Executor::Task task, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
  };
  use(executor);
}
#endif

// One more expansion, so that torch's macros see the values of ours.
#define TLE_LIBRARY(name, library) STABLE_TORCH_LIBRARY(name, library)
#define TLE_LIBRARY_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def("find_kernel(str name) -> int");
  library.def(
      "run(int request, Tensor a, Tensor? b=None, Tensor? c=None)"
      " -> (Tensor?, Tensor?, Tensor?, Tensor?)");
  library.def(
      "is_close(Tensor a, Tensor b, Tensor? rtols, Tensor? atols, float rtol, float atol,"
      " int flags) -> Tensor");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CompositeExplicitAutograd, library) {
  library.impl("find_kernel", TORCH_BOX(&find_kernel));
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, TLE_DISPATCH_KEY, library) {
  library.impl("run", TORCH_BOX(&run));
  library.impl("is_close", TORCH_BOX(&compare_tensors));
}

}  // namespace tle
