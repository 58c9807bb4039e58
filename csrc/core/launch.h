// One call of a kernel on a batch: all that the bindings tell a backend, with no trace of torch.
#pragma once

#include <vector>

#include "core/kernel.h"

namespace tle {

inline constexpr int kMaxBatchDims = 5;

// The dimensions that a launch loops over, innermost first.
struct Batch {
  int dims = 0;
  int64_t sizes[kMaxBatchDims] = {};
  int64_t count = 1;
};

// A tensor's memory. Strides count real numbers for the matrix kernels and elements for isclose.
struct Strided {
  void* data = nullptr;
  int64_t batch_strides[kMaxBatchDims] = {};
  int64_t row_stride = 0, col_stride = 0;
  bool conjugate = false;
  bool linear = true;  // one stride steps through the whole batch

  TLE_FN int64_t offset(const Batch& batch, int64_t index) const {
    if (linear) return index * batch_strides[0];
    int64_t total = 0;
    TLE_UNROLL for (int d = 0; d < kMaxBatchDims; ++d) {
      if (d >= batch.dims) break;
      total += index % batch.sizes[d] * batch_strides[d];
      index /= batch.sizes[d];
    }
    return total;
  }

  // Whether a matrix fills one run of memory, row by row or column by column.
  TLE_FN bool row_major(const Operand& a) const {
    return (a.cols == 1 || col_stride == a.parts) &&
           (a.rows == 1 || row_stride == a.cols * a.parts);
  }
  TLE_FN bool column_major(const Operand& a) const {
    return (a.rows == 1 || row_stride == a.parts) &&
           (a.cols == 1 || col_stride == a.rows * a.parts);
  }
  // Whether the whole batch does.
  TLE_FN bool dense(const Operand& a) const {
    return linear && batch_strides[0] == a.words() && (row_major(a) || column_major(a));
  }
};

struct Launch {
  Problem problem;
  Layout layout;
  Batch batch;
  Strided tensors[kMaxOperands];
  int32_t* info = nullptr;  // contiguous; null if not wanted
};

// Where a launch runs: the bindings supply torch's thread pool or CUDA stream.
struct Executor {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  void (*parallel_for)(int64_t count, int64_t grain, Task task, void* context) = nullptr;
  void* stream = nullptr;

  template <class Body>
  void for_ranges(int64_t count, int64_t grain, Body body) const {
    const Task task = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Body*>(context))(begin, end);
    };
    parallel_for(count, grain, task, &body);
  }
};

// A kernel as compiled for one backend. `run` returns whether a matrix may have failed: a CPU
// knows, and a GPU would have to wait to find out.
struct CompiledKernel {
  struct Typed {
    Layout (*layout)(Problem);
    bool (*run)(const Launch&, const Executor&);
  };
  const char* name;
  bool has_columns;
  Typed typed[4];  // float32, float64, complex64, complex128
};

std::vector<CompiledKernel>& compiled_kernels();

// Adds a kernel to this library, given the backend's Driver<Kernel, T>::run.
template <template <class> class Kernel, template <template <class> class, class> class Driver>
struct Registration {
  explicit Registration(const char* name) {
    compiled_kernels().push_back(
        {name,
         Kernel<float>::family == Family::kColumns,
         {typed<float>(), typed<double>(), typed<Complex<float>>(), typed<Complex<double>>()}});
  }

  template <class T>
  static CompiledKernel::Typed typed() {
    return {layout_of<Kernel, T>, Driver<Kernel, T>::run};
  }
};

// Calls use(Width<n>, Width<k>) and returns true if the problem is n x n with 2 <= n <= Max and,
// where the kernel takes right-hand sides, has one or n of them.
template <int Max, Family family, class Use>
bool with_fixed_size(Problem p, Use use) {
  if constexpr (Max < 2) {
    return false;
  } else {
    if (p.m != Max || p.n != Max) return with_fixed_size<Max - 1, family>(p, use);
    if constexpr (family == Family::kColumns) {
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
