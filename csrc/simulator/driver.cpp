// A stand-in for NVIDIA's driver. It refuses what the real one documents as an error, and its
// modules are shared libraries that the host's compiler has built.
#include "launcher/driver.h"

#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <mutex>
#include <vector>

#include "simulator/controls.h"
#include "simulator/grid.h"

using namespace tle::simulator;

Controls tle::simulator::tle_simulator_controls = {};

namespace tle::cu {

struct ContextState {
  int device, capability;
};

struct ModuleState : simulator::Module {
  Context context;
};

struct FunctionState {
  const ModuleState& module;
  const Kernel& kernel;
  int static_bytes = int(module.shared_bytes) - kMostSharedBytes - kGuardBytes;
  int most_dynamic_bytes = 48 * 1024 - static_bytes;
};

namespace {

Controls& controls = tle_simulator_controls;
std::deque<ContextState> contexts = {{0, 90}};  // one for each GPU
std::recursive_mutex mutex;
bool initialized = false;
std::string calls;
std::vector<std::function<std::string()>> graph;
std::vector<std::pair<Address, size_t>> allocations;

thread_local std::vector<Context> stack;
thread_local int capture_mode = 0;
thread_local std::string cause;

struct Refusal {
  Result result;
};

void require(bool condition, Result result, const std::string& otherwise) {
  if (condition) return;
  cause = otherwise;
  throw Refusal{result};
}

// A literal is not copied unless it is needed, so that a launch that is skipped costs little.
void require(bool condition, Result result, const char* otherwise) {
  if (!condition) require(false, result, std::string(otherwise));
}

template <class Body>
Result call(const char* name, Body body) try {
  const std::lock_guard lock(mutex);
  if (controls.records) calls += std::string("\n") + name;
  require(std::strcmp(name, controls.failing) != 0, controls.failure, "it was told to fail");
  require(initialized || !std::strcmp(name, "cuInit"), CUDA_ERROR_NOT_INITIALIZED,
          "cuInit was not called");
  body();
  return CUDA_SUCCESS;
} catch (Refusal refusal) {
  return refusal.result;
}

Context context() {
  require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  return stack.back();
}

void require_device(int device) {
  require(0 <= device && size_t(device) < contexts.size(), CUDA_ERROR_INVALID_DEVICE,
          "there is no such GPU");
}

void require_safe_for_capture() {
  require(!controls.captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph is being captured");
}

// The stream's number on its GPU.
int number_of(Stream stream) {
  const intptr_t handle = reinterpret_cast<intptr_t>(stream);
  require(handle == 0 || handle / kStreamsPerDevice == context()->device, CUDA_ERROR_INVALID_HANDLE,
          "the stream is of another context");
  return handle % kStreamsPerDevice;
}

void require_uncaptured(Stream stream) {
  require(number_of(stream) >= kFirstCreatedStream || !controls.captures,
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured");
}

void* allocated(Address address, size_t bytes) {
  bool inside = false;
  for (const auto& [start, size] : allocations)
    inside |= start <= address && address + bytes <= start + size;
  require(inside, CUDA_ERROR_INVALID_VALUE, "the memory was not allocated");
  return reinterpret_cast<void*>(address);
}

simulator::Module open_image(const char* image) {
  require(std::strncmp(image, ELFMAG, SELFMAG) == 0, CUDA_ERROR_INVALID_IMAGE,
          "the image is invalid");
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  const ssize_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
  std::string path = std::filesystem::temp_directory_path() / "tle-module-XXXXXX";
  const int file = mkstemp(path.data());
  const bool written = write(file, image, bytes) == bytes;
  simulator::Module module{written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr, 0};
  close(file), unlink(path.c_str());
  if (!module.handle)
    require(false, CUDA_ERROR_INVALID_IMAGE, written ? dlerror() : "no temporary file");
  const auto* const segments = reinterpret_cast<const Elf64_Phdr*>(image + header.e_phoff);
  for (int i = 0; i < header.e_phnum; ++i) {
    if (segments[i].p_type == PT_TLS) module.shared_bytes = segments[i].p_memsz;
  }
  return module;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

#define TLE_DECLARE(name, suffix, ...) Result name##suffix(__VA_ARGS__);
TLE_DRIVER_FUNCTIONS(TLE_DECLARE)

Result cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
    initialized = true;
  });
}

Result cuGetErrorString(Result, const char** text) {
  *text = cause.c_str();
  return CUDA_SUCCESS;
}

Result cuDeviceGet(Device* device, int ordinal) {
  return call(__func__, [&] { require_device(ordinal), *device = ordinal; });
}

Result cuDeviceGetAttribute(int* value, int attribute, Device device) {
  return call(__func__, [&] {
    require_device(device);
    const int capability = contexts[device].capability;
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR            ? capability / 10
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR          ? capability % 10
             : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? kMostSharedBytes
                                                                                  : -1;
    require(*value >= 0, CUDA_ERROR_INVALID_VALUE, "an unknown attribute");
  });
}

Result cuDevicePrimaryCtxRetain(Context* primary, Device device) {
  return call(__func__, [&] { require_device(device), *primary = &contexts[device]; });
}

Result cuCtxGetCurrent(Context* current) {
  return call(__func__, [&] { *current = stack.empty() ? nullptr : stack.back(); });
}

Result cuCtxGetDevice(Device* device) {
  return call(__func__, [&] { *device = context()->device; });
}

Result cuCtxPushCurrent_v2(Context pushed) {
  return call(__func__, [&] {
    require(pushed, CUDA_ERROR_INVALID_CONTEXT, "the context is null");
    stack.push_back(pushed);
  });
}

Result cuCtxPopCurrent_v2(Context* popped) {
  return call(__func__, [&] { *popped = context(), stack.pop_back(); });
}

Result cuThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, [&] {
    require(0 <= *mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE,
            "an unknown mode");
    std::swap(*mode, capture_mode);
  });
}

Result cuModuleLoadData(Module* module, const void* image) {
  return call(__func__, [&] {
    const Context owner = context();
    require_safe_for_capture();
    *module = new ModuleState{open_image(static_cast<const char*>(image)), owner};
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  return call(__func__, [&] {
    require(module->context == context(), CUDA_ERROR_INVALID_HANDLE,
            "the module is of another context");
    require_safe_for_capture();
    const auto* const kernel = static_cast<const Kernel*>(
        dlsym(module->handle, ("tle_kernel_" + std::string(name)).c_str()));
    require(kernel, CUDA_ERROR_NOT_FOUND, "the module has no such kernel");
    require(kernel->capability == context()->capability, CUDA_ERROR_NO_BINARY_FOR_GPU,
            "the module is for another architecture");
    *function = new FunctionState{*module, *kernel};
    require((*function)->most_dynamic_bytes >= 0, CUDA_ERROR_INVALID_IMAGE,
            "static shared memory exceeds 48 KB");
  });
}

Result cuFuncGetAttribute(int* value, int attribute, Function function) {
  return call(__func__, [&] {
    require(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
            "an unknown attribute");
    *value = function->static_bytes;
  });
}

Result cuFuncSetAttribute(Function function, int attribute, int value) {
  return call(__func__, [&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
            "an unknown attribute");
    require(value + function->static_bytes <= kMostSharedBytes, CUDA_ERROR_INVALID_VALUE,
            "too much shared memory");
    function->most_dynamic_bytes = value;
  });
}

Result cuLaunchKernel(Function function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream stream, void** parameters, void** extra) {
  return call(__func__, [&] {
    require(function->module.context == context(), CUDA_ERROR_INVALID_HANDLE,
            "the function is of another context");
    const int number = number_of(stream);
    if (controls.records) {
      for (const int64_t x : {int64_t(context()->device), int64_t(number), int64_t(blocks),
                              int64_t(threads), int64_t(shared_bytes)}) {
        calls += " " + std::to_string(x);
      }
    }
    require(0 < blocks && blocks <= INT32_MAX && grid_y == 1 && grid_z == 1,
            CUDA_ERROR_INVALID_VALUE, "a wrong grid size");
    require(0 < threads && threads <= unsigned(std::min(function->kernel.most_threads, 1024)) &&
                block_y == 1 && block_z == 1,
            CUDA_ERROR_INVALID_VALUE, "a wrong block size");
    require(shared_bytes <= unsigned(function->most_dynamic_bytes), CUDA_ERROR_INVALID_VALUE,
            "too much shared memory");
    require(parameters && parameters[0] && !extra, CUDA_ERROR_INVALID_VALUE, "no parameters");
    if (controls.skips) return;

    const char* const first = static_cast<const char*>(parameters[0]);
    const auto run = [=, argument =
                             std::vector<char>(first, first + function->kernel.argument_bytes)] {
      return run_grid(function->module, function->kernel, blocks, threads, shared_bytes,
                      argument.data());
    };
    if (controls.captures && number < kFirstCreatedStream) return graph.push_back(run);
    const std::string failure = run();
    require(failure.empty(), CUDA_ERROR_LAUNCH_FAILED, failure);
  });
}

Result cuMemAlloc_v2(Address* address, size_t bytes) {
  return call(__func__, [&] {
    context(), require_safe_for_capture();
    *address = reinterpret_cast<Address>(std::memset(new char[bytes], -1, bytes));
    allocations.emplace_back(*address, bytes);
  });
}

Result cuMemcpyHtoDAsync_v2(Address target, const void* source, size_t bytes, Stream stream) {
  return call(__func__, [&] {
    require_uncaptured(stream), std::memcpy(allocated(target, bytes), source, bytes);
  });
}

Result cuMemcpyDtoHAsync_v2(void* target, Address source, size_t bytes, Stream stream) {
  return call(__func__, [&] {
    require_uncaptured(stream), std::memcpy(target, allocated(source, bytes), bytes);
  });
}

Result cuStreamCreate(Stream* stream, unsigned flags) {
  return call(__func__, [&] {
    // A blocking stream would wait for torch's default one.
    require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "the stream would block");
    *stream = reinterpret_cast<Stream>(
        intptr_t(context()->device * kStreamsPerDevice + kFirstCreatedStream));
  });
}

Result cuStreamSynchronize(Stream stream) {
  return call(__func__, [&] { require_safe_for_capture(), require_uncaptured(stream); });
}

// Adds a GPU of a compute capability such as 90, and returns its number.
int tle_simulator_new_device(int capability) {
  const std::lock_guard lock(mutex);
  return contexts.emplace_back(ContextState{int(contexts.size()), capability}).device;
}

// The calls since the last time, a line each. A launch has its GPU, stream, blocks, threads and
// shared bytes.
const char* tle_simulator_calls() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::move(calls), calls.clear();
  return taken.c_str();
}

// Runs the launches that were captured and forgets them. Returns whether none failed.
bool tle_simulator_replay() {
  const std::lock_guard lock(mutex);
  bool passed = true;
  for (const auto& run : graph) passed = run().empty() && passed;
  graph.clear();
  return passed;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace tle::cu
