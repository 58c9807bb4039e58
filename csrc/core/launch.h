// One call of a kernel on a batch: all that the bindings tell a backend, with no trace of torch.
#pragma once

#include <vector>

#include "core/batch.h"

namespace tle {

// Where a launch runs: the bindings supply torch's thread pool or CUDA stream.
struct Executor {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  void (*parallel_for)(int64_t count, int64_t grain, Task task, void* context) = nullptr;
  void* stream = nullptr;
  int device = 0;

  template <class Body>
  void for_ranges(int64_t count, int64_t grain, Body body) const {
    const Task task = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Body*>(context))(begin, end);
    };
    parallel_for(count, grain, task, &body);
  }
};

struct Choice;

// A kernel as compiled for one backend.
struct CompiledKernel {
  struct Typed {
    Layout (*layout)(Problem);
    // The name of the way in which the backend runs a problem; null if it has none.
    const char* (*scheme)(Problem, const Layout&);
    // Returns whether a matrix may have failed: a CPU knows, and a GPU would have to wait.
    bool (*run)(const Launch&, const Executor&);
    // On the CPU, the PackKernel (cpu/driver.h) that runs a problem on one pack.
    void* (*routine)(Problem) = nullptr;
    // On a GPU, how its threads run a problem (launcher/choice.h).
    Choice (*choose)(Problem, const Layout&) = nullptr;
  };
  const char* name;
  Signature signature;
  Family family;
  BreakEven break_even;  // zeros if the kernel states none
  bool is_product;
  bool on_packs;   // on the CPU's lanes, rather than under the GPU's drivers
  Typed typed[4];  // float32, float64, complex64, complex128
};

std::vector<CompiledKernel>& compiled_kernels();

// The traits that a kernel may leave out.
template <class K, class = const BreakEven>
inline constexpr BreakEven break_even_of{};
template <class K>
inline constexpr BreakEven break_even_of<K, decltype(K::break_even)> = K::break_even;

template <class K, class = const bool>
inline constexpr bool states_product = false;
template <class K>
inline constexpr bool states_product<K, decltype(K::is_product)> = K::is_product;

// Adds a kernel to this library, given the backend's Driver<Kernel, T>::typed().
template <template <class> class Kernel, template <template <class> class, class> class Driver>
struct Registration {
  static_assert(layout_of<Kernel, float>({2, 2, 2, 0}).count == Kernel<float>::signature.count,
                "a kernel's layout must have one view for each operand of its signature");

  explicit Registration(const char* name) {
    const CompiledKernel::Typed first = Driver<Kernel, float>::typed();
    compiled_kernels().push_back(
        {name,
         Kernel<float>::signature,
         Kernel<float>::family,
         break_even_of<Kernel<float>>,
         states_product<Kernel<float>>,
         first.routine != nullptr,
         {first, Driver<Kernel, double>::typed(), Driver<Kernel, Complex<float>>::typed(),
          Driver<Kernel, Complex<double>>::typed()}});
  }
};

// Calls use(Width<n>, Width<k>) and returns true if the problem is n x n with 2 <= n <= Max and,
// where the kernel has a k, that is 1 or n.
template <int Max, bool kHasColumns, class Use>
bool with_fixed_size(Problem p, Use use) {
  if constexpr (Max < 2) {
    return false;
  } else {
    if (p.m != Max || p.n != Max) return with_fixed_size<Max - 1, kHasColumns>(p, use);
    if constexpr (kHasColumns) {
      if (p.k == 1) use(std::integral_constant<int, Max>(), std::integral_constant<int, 1>());
      if (p.k == Max) use(std::integral_constant<int, Max>(), std::integral_constant<int, Max>());
      return p.k == 1 || p.k == Max;
    } else {
      use(std::integral_constant<int, Max>(), std::integral_constant<int, 0>());
      return true;
    }
  }
}

}  // namespace tle
