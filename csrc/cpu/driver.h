// Runs a kernel over a batch on the CPU, a pack of matrices at a time.
#pragma once

#include "core/launch.h"
#include "cpu/pack.h"

namespace tle {

// A kernel's mathematics on one pack, whose operands are in `workspace`. Returns `info`.
template <class S>
using PackKernel = Pack<S> (*)(Pack<S>* workspace, Problem problem);

// A kernel that cannot fail may specialize this, where TLE_CPU_DRIVER is defined, with a way to run
// that needs no packs. Returns whether it ran.
#define TLE_CPU_DRIVER
template <template <class> class Kernel, class Element>
struct Unpacked {
  static bool run(const Launch&, const Executor&) { return false; }
};

// Returns whether a matrix failed.
template <class S>
bool run_packs(PackKernel<S> kernel, Family family, const Launch& launch, const Executor& executor);

}  // namespace tle
