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

// TORCH_BOX for any number of inputs.
static void boxed_run(StableIValue* stack, uint64_t arguments, uint64_t) {
  namespace abi = torch::stable::detail;
  Inputs inputs;
  for (uint64_t i = 1; i < arguments; ++i) inputs[i - 1] = abi::to<Tensor>(stack[i]);
  const Outputs outputs = run(abi::to<int64_t>(stack[0]), inputs);
  for (size_t i = 0; i < outputs.size(); ++i) stack[i] = abi::from(outputs[i]);
}

// One more expansion, so that torch's macros see the values of ours.
#define TLE_LIBRARY(name, library) STABLE_TORCH_LIBRARY(name, library)
#define TLE_LIBRARY_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def("find_kernel(str name) -> int");
  std::string inputs;
  for (int count = 1; count <= kMaxInputs; ++count) {
    const std::string number = std::to_string(count);
    inputs += ", Tensor input" + number;
    library.def(
        ("run" + number + "(int request" + inputs + ") -> (Tensor?, Tensor?, Tensor?, Tensor?)")
            .c_str());
  }
  library.def(
      "is_close(Tensor a, Tensor b, Tensor? rtols, Tensor? atols, float rtol, float atol,"
      " int flags) -> Tensor");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CompositeExplicitAutograd, library) {
  library.impl("find_kernel", TORCH_BOX(&find_kernel));
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, TLE_DISPATCH_KEY, library) {
  for (int count = 1; count <= kMaxInputs; ++count) {
    library.impl(("run" + std::to_string(count)).c_str(), boxed_run);
  }
  library.impl("is_close", TORCH_BOX(&compare_tensors));
}

}  // namespace tle
