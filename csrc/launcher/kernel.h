// A kernel in the GPU library's table: its layout and its choice of scheme, but none of its code.
// The build uses this file as it does cpu/looped.h.
#pragma once

#include "launcher/recipes.h"

namespace tle {

template <template <class> class Kernel>
inline constexpr const char* kernel_name = nullptr;

template <template <class> class Kernel, class T>
struct GpuDriver {
  static bool run(const Launch& launch, const Executor& executor) {
    constexpr int dtype = (sizeof(Real<T>) == 8) + 2 * is_complex<T>;
    const Choice choice = choose<Kernel, T>(launch.problem, launch.layout);
    const std::string recipe =
        recipe_of(kernel_name<Kernel>, dtype, launch.problem, launch.layout, choice);
    start(functions_for(recipe, executor.device), choice, launch, executor.stream);
    return true;
  }

  static CompiledKernel::Typed typed() {
    return {layout_of<Kernel, T>, scheme_name<Kernel, T>, run, nullptr, choose<Kernel, T>};
  }
};

#define TLE_COMPILE(Kernel, name)                           \
  template <>                                               \
  inline constexpr const char* kernel_name<Kernel> = #name; \
  const Registration<Kernel, GpuDriver> registered_##name(#name)

}  // namespace tle
