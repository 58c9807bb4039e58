#include "launcher/platform.h"

#include <cstdint>

#include "launcher/symbols.h"

namespace tle {

void* driver_symbol(const char* name) { return symbol_in("libcuda.so.1", name); }

int gpu_of(int device_index) { return device_index; }

void* current_stream(int device) {
  static const auto get = torch_function<int32_t(int32_t device, void** stream)>(
      "libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  if (get(device, &stream) != 0) {
    throw std::runtime_error("torch cannot use cuda:" + std::to_string(device));
  }
  return stream;
}

}  // namespace tle
