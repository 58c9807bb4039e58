// A kernel for the GPU. The build uses this file as it does cpu/looped.h.
#pragma once

#include "cuda/launches.h"

#define TLE_COMPILE(Kernel, name) \
  const Registration<Kernel, GpuDriver<Cuda>::Of> registered_##name(#name)
