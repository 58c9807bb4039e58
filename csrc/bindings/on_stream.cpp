// The executor of the GPU's library, torch's current stream, and the op that starts any kernel
// there.
#include "bindings/library.h"
#include "bindings/tensors.h"
#include "launcher/functions.h"
#include "launcher/platform.h"

namespace tle {

void with_executor(const Tensor& tensor, const std::function<void(const Executor&)>& use) {
  Executor executor;
  executor.device = gpu_of(tensor.get_device_index());
  executor.stream = current_stream(executor.device);
  use(executor);
}

// The kernel's one parameter is a struct of 64-bit words: the tensors' addresses, then `words`.
static void launch(int64_t number, int64_t blocks, int64_t threads, int64_t shared_bytes,
                   std::vector<Tensor> tensors, std::vector<int64_t> words) {
  const Function& function = function_numbered(number);
  int64_t argument[kMostArgumentBytes / sizeof(int64_t)] = {}, *next = argument;
  STD_TORCH_CHECK(tensors.size() + words.size() <= std::size(argument),
                  "torch_linalg_ext: a kernel takes at most 512 tensors and words");
  for (const Tensor& tensor : tensors) {
    STD_TORCH_CHECK(tensor.device() == tensors[0].device() &&
                        gpu_of(tensor.get_device_index()) == function.device,
                    "torch_linalg_ext: a tensor is not on the kernel's device");
    *next = reinterpret_cast<int64_t>(tensor.const_data_ptr());
    STD_TORCH_CHECK(*next++ || tensor.numel() == 0, "torch_linalg_ext: a tensor has no data");
  }
  std::copy(words.begin(), words.end(), next);
  function.launch({blocks, threads, shared_bytes}, current_stream(function.device), argument);
}

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def(
      "launch(int function, int blocks, int threads, int shared_bytes, Tensor[] tensors, int[] "
      "words) -> ()");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, TLE_DISPATCH_KEY, library) {
  library.impl("launch", TORCH_BOX(&launch));
}

}  // namespace tle
