#include "launcher/trial.h"

#include <map>
#include <mutex>

#include "launcher/context.h"

namespace tle {
namespace {

constexpr size_t kScratchBytes = 1 << 20, kAlignment = 256;

// Kept for good, because freeing memory waits for the whole GPU.
struct Scratch {
  cu::Address memory = 0;
  cu::Stream stream = nullptr;
};

}  // namespace

void try_on_copies(int device, const std::vector<Buffer>& buffers,
                   const std::function<void(void* const*, void*)>& start) {
  static std::mutex mutex;
  static std::map<int, Scratch> scratches;
  const std::lock_guard lock(mutex);
  const OnDevice current(device);
  const RelaxedCapture relaxed;
  Scratch& scratch = scratches[device];
  if (!scratch.memory) TLE_DRIVER(cuMemAlloc_v2, &scratch.memory, kScratchBytes);
  if (!scratch.stream) TLE_DRIVER(cuStreamCreate, &scratch.stream, cu::CU_STREAM_NON_BLOCKING);

  std::vector<void*> copies;
  size_t used = 0;
  for (const Buffer& buffer : buffers) {
    if (used + buffer.bytes > kScratchBytes) throw std::runtime_error("a trial has too much data");
    const cu::Address copy = buffer.bytes ? scratch.memory + used : 0;
    if (copy) TLE_DRIVER(cuMemcpyHtoDAsync_v2, copy, buffer.data, buffer.bytes, scratch.stream);
    copies.push_back(reinterpret_cast<void*>(copy));
    used += (buffer.bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  start(copies.data(), scratch.stream);
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto copy = reinterpret_cast<cu::Address>(copies[i]);
    if (copy)
      TLE_DRIVER(cuMemcpyDtoHAsync_v2, buffers[i].data, copy, buffers[i].bytes, scratch.stream);
  }
  TLE_DRIVER(cuStreamSynchronize, scratch.stream);
}

}  // namespace tle
