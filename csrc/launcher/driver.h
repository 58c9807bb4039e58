// The part of NVIDIA's driver API that we use, declared here so that the build needs no toolkit.
// test/cuda/test_driver_api.py holds it to cuda.h.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace tle::cu {

using Result = int;
using Device = int;
using Address = unsigned long long;
using Context = struct ContextState*;
using Module = struct ModuleState*;
using Function = struct FunctionState*;
using Stream = struct StreamState*;

// Each as X(name in cuda.h, value).
#define TLE_DRIVER_CONSTANTS(X)                                \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)          \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)          \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
  X(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)                    \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)        \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                         \
  X(CU_STREAM_NON_BLOCKING, 1)                                 \
  X(CUDA_SUCCESS, 0)                                           \
  X(CUDA_ERROR_INVALID_VALUE, 1)                               \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                               \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                             \
  X(CUDA_ERROR_INVALID_DEVICE, 101)                            \
  X(CUDA_ERROR_INVALID_IMAGE, 200)                             \
  X(CUDA_ERROR_INVALID_CONTEXT, 201)                           \
  X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                         \
  X(CUDA_ERROR_INVALID_HANDLE, 400)                            \
  X(CUDA_ERROR_NOT_FOUND, 500)                                 \
  X(CUDA_ERROR_LAUNCH_FAILED, 719)                             \
  X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)

// Each as X(name in cuda.h, the suffix of its symbol, parameters).
#define TLE_DRIVER_FUNCTIONS(X)                                                                 \
  X(cuInit, , unsigned flags)                                                                   \
  X(cuGetErrorString, , Result error, const char** text)                                        \
  X(cuDeviceGet, , Device* device, int ordinal)                                                 \
  X(cuDeviceGetAttribute, , int* value, int attribute, Device device)                           \
  X(cuDevicePrimaryCtxRetain, , Context* context, Device device)                                \
  X(cuCtxGetCurrent, , Context* context)                                                        \
  X(cuCtxGetDevice, , Device* device)                                                           \
  X(cuCtxPushCurrent, _v2, Context context)                                                     \
  X(cuCtxPopCurrent, _v2, Context* context)                                                     \
  X(cuThreadExchangeStreamCaptureMode, , int* mode)                                             \
  X(cuModuleLoadData, , Module* module, const void* image)                                      \
  X(cuModuleGetFunction, , Function* function, Module module, const char* name)                 \
  X(cuFuncGetAttribute, , int* value, int attribute, Function function)                         \
  X(cuFuncSetAttribute, , Function function, int attribute, int value)                          \
  X(cuLaunchKernel, , Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,     \
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream stream, \
    void** parameters, void** extra)                                                            \
  X(cuMemAlloc, _v2, Address* address, size_t bytes)                                            \
  X(cuMemcpyHtoDAsync, _v2, Address target, const void* source, size_t bytes, Stream stream)    \
  X(cuMemcpyDtoHAsync, _v2, void* target, Address source, size_t bytes, Stream stream)          \
  X(cuStreamCreate, , Stream* stream, unsigned flags)                                           \
  X(cuStreamSynchronize, , Stream stream)

#define TLE_CONSTANT(name, value) inline constexpr int name = value;
TLE_DRIVER_CONSTANTS(TLE_CONSTANT)
#undef TLE_CONSTANT

struct Api {
#define TLE_POINTER(name, suffix, ...) Result (*name##suffix)(__VA_ARGS__);
  TLE_DRIVER_FUNCTIONS(TLE_POINTER)
#undef TLE_POINTER
};

// Opens and initializes the driver on the first call.
const Api& api();

struct Error : std::runtime_error {
  Result result;
  Error(Result result, const std::string& message) : runtime_error(message), result(result) {}
};

void check(Result result, const char* name);

// Calls a function of the driver, and throws if it fails.
#define TLE_DRIVER(name, ...) ::tle::cu::check(::tle::cu::api().name(__VA_ARGS__), #name)

}  // namespace tle::cu
