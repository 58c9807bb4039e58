// One kernel for one instruction set. The build compiles this file once for each header in
// csrc/kernels, which it names in TLE_KERNEL_HEADER, TLE_KERNEL and TLE_KERNEL_NAME.
#include "cpu/driver.h"
#include TLE_KERNEL_HEADER

namespace tle {
namespace {

// The x86 baseline only serves processors without AVX2, so it is not worth the time to unroll.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kUnroll = false;
#else
constexpr bool kUnroll = true;
#endif

template <template <class> class Kernel, class Element>
struct Driver {
  using S = Real<Element>;
  using T = std::conditional_t<is_complex<Element>, Complex<Pack<S>>, Pack<S>>;
  static constexpr Family family = Kernel<Element>::family;

  static Pack<S> any_size(Pack<S>* workspace, Problem problem) {
    return run_kernel<Kernel, T>(Solo(), workspace, problem);
  }

  // The same source, inlined whole so that its sizes become constants and its loops unroll.
  template <int N, int K>
  __attribute__((flatten)) static Pack<S> fixed_size(Pack<S>* workspace, Problem problem) {
    return run_kernel<Kernel, T>(Solo(), workspace, {N, N, K, problem.flags});
  }

  static PackKernel<S> choose(Problem problem) {
    PackKernel<S> kernel = any_size;
    constexpr int largest = kUnroll ? cpu_unrolled_max(family, is_complex<Element>) : 0;
    with_fixed_size<largest, Kernel<Element>::signature.has_columns>(
        problem, [&](auto n, auto k) { kernel = fixed_size<n, k>; });
    return kernel;
  }

  static CompiledKernel::Typed typed() {
    return {layout_of<Kernel, Element>,
            [](Problem p, const Layout&) { return choose(p) == any_size ? "looped" : "unrolled"; },
            [](const Launch& launch, const Executor& executor) {
              return !Unpacked<Kernel, Element>::run(launch, executor) &&
                     run_packs(choose(launch.problem), family, launch, executor);
            },
            [](Problem p) { return reinterpret_cast<void*>(choose(p)); }};
  }
};

const Registration<TLE_KERNEL, Driver> registration(TLE_KERNEL_NAME);

}  // namespace
}  // namespace tle
