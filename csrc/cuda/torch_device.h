// torch's current CUDA device and stream, from the C functions of its stable ABI.
#pragma once

#include <cstdint>

#include "cuda/torch_library.h"

namespace tle {

// Makes a device the current one while it lives.
class TorchDevice {
 public:
  explicit TorchDevice(int32_t index) : index_(index) { check(shim().enter(index, &guard_)); }
  TorchDevice(const TorchDevice&) = delete;
  ~TorchDevice() { shim().leave(guard_); }

  void* current_stream() const {
    void* stream = nullptr;
    check(shim().stream(index_, &stream));
    return stream;
  }

 private:
  using Get = int32_t(int32_t device, void** result);
  using Release = int32_t(void* guard);

  struct Shim {
    static constexpr const char* library = "libtorch_cuda.so";
    Get* enter = torch_function<Get>(library, "aoti_torch_create_cuda_guard");
    Release* leave = torch_function<Release>(library, "aoti_torch_delete_cuda_guard");
    Get* stream = torch_function<Get>(library, "aoti_torch_get_current_cuda_stream");
  };

  static const Shim& shim() {
    static const Shim functions;
    return functions;
  }

  void check(int32_t status) const {
    if (status != 0) throw std::runtime_error("torch cannot use cuda:" + std::to_string(index_));
  }

  int32_t index_;
  void* guard_ = nullptr;
};

}  // namespace tle
