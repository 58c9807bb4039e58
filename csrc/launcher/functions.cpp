#include "launcher/functions.h"

#include <deque>
#include <mutex>

#include "launcher/context.h"

namespace tle {
namespace {

std::mutex mutex;
std::deque<Function> loaded;

}  // namespace

void Function::launch(Grid grid, void* stream, const void* argument) const {
  for (const int64_t number : {grid.blocks, grid.threads, grid.shared_bytes}) {
    if (number < 0 || number > INT32_MAX)
      throw std::runtime_error("torch_linalg_ext: a launch's size is out of range");
  }
  if (grid.blocks == 0) return;
  const OnDevice current(device);
  void* parameters[] = {const_cast<void*>(argument)};
  TLE_DRIVER(cuLaunchKernel, handle, grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes,
             static_cast<cu::Stream>(stream), parameters, nullptr);
}

int64_t load_function(const void* image, const char* name, int device) {
  const OnDevice current(device);
  const RelaxedCapture relaxed;
  cu::Module module;
  cu::Function handle;
  TLE_DRIVER(cuModuleLoadData, &module, image);
  TLE_DRIVER(cuModuleGetFunction, &handle, module, name);  // this ends any lazy loading

  // Without asking, a block may use 48 KB.
  int static_bytes;
  TLE_DRIVER(cuFuncGetAttribute, &static_bytes, cu::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle);
  const int most =
      device_attribute(device, cu::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  TLE_DRIVER(cuFuncSetAttribute, handle, cu::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
             most - static_bytes);

  const std::lock_guard lock(mutex);
  loaded.push_back({handle, device});
  return loaded.size();
}

const Function& function_numbered(int64_t number) {
  const std::lock_guard lock(mutex);
  if (number < 1 || size_t(number) > loaded.size())
    throw std::runtime_error("torch_linalg_ext: no such function");
  return loaded[number - 1];
}

}  // namespace tle
