// Runs a kernel over a batch on the CPU, a pack of matrices at a time.
#pragma once

#include "core/launch.h"
#include "core/team.h"
#include "cpu/pack.h"

namespace tle {

// A kernel's mathematics on one pack, whose operands are in `workspace`. Returns `info`.
template <class S>
using PackKernel = Pack<S> (*)(Pack<S>* workspace, Problem problem);

template <class Element>
using Packed =
    std::conditional_t<is_complex<Element>, Complex<Pack<Real<Element>>>, Pack<Real<Element>>>;

// The code that cpu/unrolled.h compiled for a problem's size; null if there is none.
template <template <class> class Kernel, class Element>
struct Unrolled {
  static PackKernel<Real<Element>> find(Problem problem);
};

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
