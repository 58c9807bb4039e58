// Runs a kernel's grid on the host, block by block, with a fiber for each thread.
//
// A thread runs alone until it has to wait, and a warp until none of its threads can go on. Every
// other block runs its threads in reverse order, and shared memory starts as NaN. So a missing
// barrier gives a wrong result.
#pragma once

#include <string>

#include "simulator/machine.h"

namespace tle::simulator {

struct Module {
  void* handle;         // from dlopen
  size_t shared_bytes;  // the size of its thread-local storage
};

// Returns what went wrong, if anything did. One grid may run at a time.
std::string run_grid(const Module& module, const Kernel& kernel, unsigned blocks, unsigned threads,
                     unsigned dynamic_bytes, const void* argument);

}  // namespace tle::simulator
