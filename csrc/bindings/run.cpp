// The op that runs any matrix kernel.
#include <algorithm>

#include "bindings/ops.h"

namespace tle {
namespace {

constexpr int kConjugateBit = 8, kOmitCleanInfoBit = 14, kKernelBit = 15;
constexpr int64_t kMaxExtent = 1024;  // keeps a workspace's size within an int

constexpr ScalarType kDtypes[] = {ScalarType::Float, ScalarType::Double, ScalarType::ComplexFloat,
                                  ScalarType::ComplexDouble};

int dtype_index(const Tensor& tensor) {
  const int index = int(std::find(kDtypes, kDtypes + 4, tensor.scalar_type()) - kDtypes);
  STD_TORCH_CHECK(index < 4, "torch_linalg_ext: no kernel for this dtype");
  return index;
}

// Holds the operands of one call, and runs them in groups of at most kMaxColumns columns.
class Call {
 public:
  Call(int64_t request, const Inputs& inputs) : request_(request), inputs_(inputs) {
    const size_t id = size_t(request >> kKernelBit);
    STD_TORCH_CHECK(id < compiled_kernels().size(), "torch_linalg_ext: no such kernel");
    const CompiledKernel& kernel = compiled_kernels()[id];
    const Tensor& a = *inputs_[0];
    dtype_ = dtype_index(a);
    typed_ = kernel.typed[dtype_];

    const auto sizes = a.sizes();
    STD_TORCH_CHECK(sizes.size() >= 2, "torch_linalg_ext: the first operand must be a matrix");
    const int64_t m = sizes[sizes.size() - 2], n = sizes[sizes.size() - 1];
    STD_TORCH_CHECK(std::max(m, n) <= kMaxExtent, "torch_linalg_ext: the matrix is too large");
    if (kernel.has_columns) {
      STD_TORCH_CHECK(inputs_[1] && inputs_[1]->dim() >= 2, "torch_linalg_ext: no right-hand side");
      columns_ = inputs_[1]->size(-1);
    }
    // The last group has at least one column, if there is any: it is the one that sets `info`.
    groups_ = columns_ > 0 ? (columns_ - 1) / kMaxColumns : 0;
    problem_ = {int(m), int(n), int(columns_ - groups_ * kMaxColumns), int(request & 0xff)};
    layout_ = typed_.layout(problem_);
    // Only independent columns can be cut into groups: B in, and as many columns out.
    STD_TORCH_CHECK(groups_ == 0 || layout_.count == 3, "torch_linalg_ext: too many columns");
    check_inputs();
  }

  Outputs run() {
    const Tensor& a = *inputs_[0];
    Loop loop(batch_);
    OptionalTensor outputs[3], info;
    for (int i = 0; i < layout_.count; ++i) {
      const Operand& operand = layout_.operands[i];
      Strided strided;
      if (i < layout_.inputs) {
        strided.conjugate = operand.parts == 2 && (request_ >> (kConjugateBit + i) & 1);
        loop.add(*inputs_[i], operand.rank, operand.parts, strided);
      } else {
        Shape shape = batch_;
        if (operand.rank > 0) shape.push_back(operand.rows);
        if (operand.rank > 1) shape.push_back(cols_of(i));
        const Tensor& output = outputs[i - layout_.inputs].emplace(allocate(shape, dtype_of(i), a));
        loop.add(output, operand.rank, operand.parts, strided);
      }
    }
    int32_t* codes = nullptr;
    if (layout_.returns_info) {
      codes = static_cast<int32_t*>(info.emplace(allocate(batch_, ScalarType::Int, a)).data_ptr());
    }

    bool failed = false;
    with_executor(a, [&](const Executor& executor) {
      if (groups_ > 0) run_full_groups(loop, executor);
      failed = launch(loop, problem_, layout_, codes, executor);
    });
    if (!failed && (request_ >> kOmitCleanInfoBit & 1)) info.reset();
    return {outputs[0], outputs[1], outputs[2], info};
  }

 private:
  // Where columns are cut into groups, every operand but the first has all of them.
  int64_t cols_of(int i) const {
    return groups_ > 0 && i > 0 ? columns_ : layout_.operands[i].cols;
  }

  ScalarType dtype_of(int i) const {
    return kDtypes[dtype_ % 2 + 2 * (layout_.operands[i].parts - 1)];
  }

  void check_inputs() {
    for (int i = 0; i < layout_.inputs; ++i) {
      STD_TORCH_CHECK(inputs_[i], "torch_linalg_ext: an operand is missing");
      const Tensor& input = *inputs_[i];
      const Operand& operand = layout_.operands[i];
      broadcast_into(batch_, input, operand.rank);
      STD_TORCH_CHECK(operand.rank != 1 || input.size(-1) == operand.rows,
                      "torch_linalg_ext: an operand has the wrong length");
      STD_TORCH_CHECK(
          operand.rank < 2 || (input.size(-2) == operand.rows && input.size(-1) == cols_of(i)),
          "torch_linalg_ext: an operand has the wrong shape");
      STD_TORCH_CHECK(input.scalar_type() == dtype_of(i) && input.device() == inputs_[0]->device(),
                      "torch_linalg_ext: an operand has the wrong dtype or device");
    }
  }

  // Runs all groups but the last as one more batch dimension, and leaves `loop` at the last.
  void run_full_groups(Loop& loop, const Executor& executor) const {
    Loop grouped = loop;
    int64_t strides[kMaxOperands] = {};
    for (int i = 1; i < layout_.count; ++i) {
      strides[i] = loop.tensor(i).col_stride * kMaxColumns;
      loop.advance(i, strides[i] * groups_);
    }
    grouped.add_dimension(groups_, strides);
    Problem problem = problem_;
    problem.k = kMaxColumns;
    launch(grouped, problem, typed_.layout(problem), nullptr, executor);
  }

  bool launch(Loop& loop, Problem problem, const Layout& layout, int32_t* codes,
              const Executor& executor) const {
    bool failed = false;
    loop.for_each_batch([&](const Batch& batch, const Strided* tensors, int64_t position) {
      Launch launch{problem, layout, batch, {}, codes ? codes + position : nullptr};
      std::copy_n(tensors, layout.count, launch.tensors);
      failed |= typed_.run(launch, executor);
    });
    return failed;
  }

  int64_t request_;
  const Inputs& inputs_;
  int dtype_;
  CompiledKernel::Typed typed_;
  int64_t columns_ = 0, groups_ = 0;
  Problem problem_;
  Layout layout_;
  Shape batch_;
};

}  // namespace

std::vector<CompiledKernel>& compiled_kernels() {
  static std::vector<CompiledKernel> kernels;
  return kernels;
}

int64_t find_kernel(std::string name) {
  const auto& kernels = compiled_kernels();
  const auto found =
      std::find_if(kernels.begin(), kernels.end(),
                   [&](const CompiledKernel& kernel) { return kernel.name == name; });
  STD_TORCH_CHECK(found != kernels.end(), "torch_linalg_ext: no kernel named ", name);
  return (found - kernels.begin()) << kKernelBit;
}

Outputs run(int64_t request, const Inputs& inputs) { return Call(request, inputs).run(); }

}  // namespace tle
