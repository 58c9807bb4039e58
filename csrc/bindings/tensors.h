// From torch's tensors to the strides and batches that backends take.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <functional>
#include <vector>

#include "core/launch.h"

namespace tle {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

// Makes `shape` the broadcast of itself and all but the last `rank` dimensions of `tensor`.
void broadcast_into(Shape& shape, const Tensor& tensor, int rank);

// A new contiguous tensor on the device of `like`, or one whose matrices are column-major.
Tensor allocate(const Shape& shape, ScalarType dtype, const Tensor& like, bool by_columns = false);

// A loop over the broadcast batch of some tensors.
class Loop {
 public:
  explicit Loop(const Shape& shape);

  // Adds the next tensor, whose last `rank` dimensions are not part of the batch. Strides are
  // multiplied by `parts`.
  void add(const Tensor& tensor, int rank, int parts, Strided strided);

  // Gives the next place to an operand that has no tensor.
  void skip();

  // Adds an innermost dimension, with each tensor's stride along it.
  void add_dimension(int64_t size, const int64_t (&strides)[kMaxOperands]);

  // Orders the dimensions as the first tensor lies in memory, for work that can go in any order.
  void follow_first_tensor();

  Strided& tensor(int i) { return tensors_[i]; }
  // Moves a tensor's data by a number of strides' units.
  void advance(int i, int64_t units);

  // Merges adjacent dimensions, then calls run(batch, tensors, position of the batch's first
  // element): once, unless more dimensions remain than a Batch holds.
  using Run = std::function<void(const Batch&, const Strided*, int64_t)>;
  void for_each_batch(const Run& run);

 private:
  struct Dimension {
    int64_t size;
    int64_t strides[kMaxOperands];
  };

  void merge_dimensions();
  void split(int dims, int64_t& position, const Run& run);

  std::vector<Dimension> dims_;  // innermost first
  Strided tensors_[kMaxOperands];
  int64_t unit_bytes_[kMaxOperands] = {};
  int count_ = 0;
};

// Where a tensor's kernels run: see on_threads.cpp and on_stream.cpp.
void with_executor(const Tensor& tensor, const std::function<void(const Executor&)>& use);

}  // namespace tle
