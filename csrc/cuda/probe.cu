// Whether the kernels run on a GPU, and give right results.
//
// The probe has its own memory and its own stream, which waits for no other. So torch sees nothing
// of it, and a graph that is being captured, by any thread, is not disturbed.
#include "cuda/self_check.h"
#include "cuda/torch_device.h"
#include "cuda/warp.h"

namespace tle {
namespace {

__device__ float memory[SelfCheck::kWords];

// Lets this thread wait for a stream during a capture.
struct RelaxedCapture {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  RelaxedCapture() { check_cuda(cudaThreadExchangeStreamCaptureMode(&mode)); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
};

struct OwnStream {
  cudaStream_t handle = nullptr;
  OwnStream() { check_cuda(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  ~OwnStream() { cudaStreamDestroy(handle); }
};

std::string run_self_check(int index) {
  const TorchDevice device(index);
  const RelaxedCapture relaxed;
  const OwnStream stream;
  void* address = nullptr;
  check_cuda(cudaGetSymbolAddress(&address, memory));
  const auto copy = [&](float* target, const float* source) {
    check_cuda(cudaMemcpyAsync(target, source, SelfCheck::kWords * sizeof(float), cudaMemcpyDefault,
                               stream.handle));
    check_cuda(cudaStreamSynchronize(stream.handle));
  };
  return SelfCheck{static_cast<float*>(address), {nullptr, stream.handle}, copy}.run();
}

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string remedy(cudaError_t status, const std::string& capability) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
      return "update NVIDIA's driver to one for CUDA " +
             dotted(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10) +
             ", or install torch_linalg_ext again with an older nvcc";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorInvalidKernelImage:
    case cudaErrorInvalidSymbol:
      return "install torch_linalg_ext again with TORCH_CUDA_ARCH_LIST=" + capability;
    default:
      return "install torch_linalg_ext again on this machine, with the nvcc of torch's CUDA "
             "version";
  }
}

std::string probe(int index) {
  int major = 0, minor = 0;
  try {
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
    check_cuda(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
    if (10 * major + minor < 75) {
      return "ours need compute capability 7.5, and this GPU has " + dotted(major, minor);
    }
    return run_self_check(index);
  } catch (const CudaError& error) {
    cudaGetLastError();  // or the next launch, on another device, would report it
    return std::string("ours cannot run (") + cudaGetErrorString(error.status) + "); " +
           remedy(error.status, dotted(major, minor));
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace
}  // namespace tle

const char* torch_linalg_ext_probe(int device) {
  static thread_local std::string reason;
  reason = tle::probe(device);
  return reason.c_str();
}
