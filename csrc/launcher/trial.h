// A launch on copies of the host's memory, for the check on first use.
//
// It has its own memory and its own stream, which waits for no other. So torch sees nothing of it,
// and a graph that is being captured, by any thread, is not disturbed.
#pragma once

#include <functional>
#include <vector>

namespace tle {

struct Buffer {
  void* data;
  size_t bytes;
};

// Copies the buffers to the GPU, calls start(their addresses there, a stream), and copies them
// back.
void try_on_copies(int device, const std::vector<Buffer>& buffers,
                   const std::function<void(void* const* copies, void* stream)>& start);

}  // namespace tle
