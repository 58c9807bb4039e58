// Compiled kernels that are loaded on a GPU. None is ever unloaded: a captured graph may hold it.
#pragma once

#include <cstdint>

#include "launcher/driver.h"

namespace tle {

inline constexpr int kMostArgumentBytes = 4096;

struct Grid {
  int64_t blocks, threads, shared_bytes;
};

struct Function {
  cu::Function handle;
  int device;

  // The kernel has one parameter, which is copied from `argument`.
  void launch(Grid grid, void* stream, const void* argument) const;
};

// Loads a cubin or PTX, and returns a number above zero for its kernel of this name.
int64_t load_function(const void* image, const char* name, int device);

const Function& function_numbered(int64_t number);

}  // namespace tle
