// Where the operands of one call lie in memory. A GPU's kernel gets this as its argument.
#pragma once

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
  void* data = nullptr;  // null for an input of zeros, and for an output that is not wanted
  int64_t batch_strides[kMaxBatchDims] = {};
  int64_t row_stride = 0, col_stride = 0;
  bool conjugate = false;
  bool linear = true;  // one stride steps through the whole batch

  TLE_FN int64_t offset(const Batch& batch, int64_t index) const {
    if (linear) return index * batch_strides[0];
    int64_t total = 0;
    TLE_ROLLED for (int d = 0; d < batch.dims; ++d) {
      total += index % batch.sizes[d] * batch_strides[d];
      index /= batch.sizes[d];
    }
    return total;
  }

  TLE_FN int64_t at(int i, int j) const { return i * row_stride + j * col_stride; }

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

}  // namespace tle
