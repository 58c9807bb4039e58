// A kernel compiled for each of the smallest sizes, or with TLE_UNROLLED=0 for none. The build uses
// this file as it does cpu/looped.h, with other flags.
#pragma once

#include "cpu/driver.h"

namespace tle {

// The kernel's source, inlined whole so that its sizes become constants and its loops unroll.
template <template <class> class Kernel, class Element, int N, int K>
__attribute__((flatten)) Pack<Real<Element>> fixed_size(Pack<Real<Element>>* workspace,
                                                        Problem problem) {
  return run_kernel<Kernel, Packed<Element>>(Solo(), workspace, {N, N, K, problem.flags});
}

template <template <class> class Kernel, class Element>
PackKernel<Real<Element>> Unrolled<Kernel, Element>::find(Problem problem) {
  PackKernel<Real<Element>> kernel = nullptr;
  constexpr int largest =
      TLE_UNROLLED * cpu_unrolled_max(Kernel<Element>::family, is_complex<Element>);
  with_fixed_size<largest, Kernel<Element>::signature.has_columns>(
      problem, [&](auto n, auto k) { kernel = fixed_size<Kernel, Element, n, k>; });
  return kernel;
}

#define TLE_COMPILE(Kernel, name)                   \
  template struct Unrolled<Kernel, float>;          \
  template struct Unrolled<Kernel, double>;         \
  template struct Unrolled<Kernel, Complex<float>>; \
  template struct Unrolled<Kernel, Complex<double>>

}  // namespace tle
