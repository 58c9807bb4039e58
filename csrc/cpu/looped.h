// A kernel for one instruction set and any size. The build writes units that include this file and
// some headers of csrc/kernels, and then say TLE_COMPILE for each.
#pragma once

#include "cpu/driver.h"

namespace tle {

template <template <class> class Kernel, class Element>
struct CpuDriver {
  using S = Real<Element>;

  static Pack<S> any_size(Pack<S>* workspace, Problem problem) {
    return run_kernel<Kernel, Packed<Element>>(Solo(), workspace, problem);
  }

  static PackKernel<S> choose(Problem problem) {
    const PackKernel<S> unrolled = Unrolled<Kernel, Element>::find(problem);
    return unrolled ? unrolled : any_size;
  }

  static CompiledKernel::Typed typed() {
    return {layout_of<Kernel, Element>,
            [](Problem p, const Layout&) { return choose(p) == any_size ? "looped" : "unrolled"; },
            [](const Launch& launch, const Executor& executor) {
              return !Unpacked<Kernel, Element>::run(launch, executor) &&
                     run_packs(choose(launch.problem), Kernel<Element>::family, launch, executor);
            },
            [](Problem p) { return reinterpret_cast<void*>(choose(p)); }};
  }
};

#define TLE_COMPILE(Kernel, name) const Registration<Kernel, CpuDriver> registered_##name(#name)

}  // namespace tle
