// The op that runs any matrix kernel.
#include <algorithm>

#include "bindings/ops.h"
#include "bindings/plan.h"

namespace tle {
namespace {

constexpr ScalarType kDtypes[] = {ScalarType::Float, ScalarType::Double, ScalarType::ComplexFloat,
                                  ScalarType::ComplexDouble};

// Holds the operands of one call, and runs them as the plan says.
class Call {
 public:
  Call(int64_t request, const OptionalTensor* inputs)
      : request_(request),
        signature_(kernel_of(request).signature),
        inputs_(inputs),
        plan_(plan()) {}

  bool run(OptionalTensor* outputs) {
    if (!plan_.scheme) return false;
    const Tensor& first = *inputs_[0];
    Loop loop(batch_);
    for (int i = 0; i < signature_.count; ++i) {
      const Operand& operand = plan_.layout.operands[i];
      const bool is_input = i < signature_.inputs;
      Strided strided;
      if (is_input ? !inputs_[i] : !operand.wanted) {
        loop.skip();
      } else if (is_input) {
        check_input(i);
        strided.conjugate = operand.parts == 2 && (request_ >> (kConjugateBit + i) & 1);
        loop.add(*inputs_[i], operand.rank, operand.parts, strided);
      } else {
        const bool by_columns = operand.rank == 2 && (request_ >> kColumnMajorBit & 1);
        Shape shape = batch_;
        if (operand.rank > 0) shape.push_back(operand.rows);
        if (operand.rank > 1) shape.push_back(cols_of(i));
        loop.add((outputs++)->emplace(allocate(shape, dtype_of(i), first, by_columns)),
                 operand.rank, operand.parts, strided);
      }
    }
    int32_t* codes = nullptr;
    if (signature_.returns_info) {
      codes = static_cast<int32_t*>(
          outputs->emplace(allocate(batch_, ScalarType::Int, first)).data_ptr());
    }

    bool failed = false;
    with_executor(first, [&](const Executor& executor) {
      if (plan_.groups > 0) run_full_groups(loop, executor);
      failed = launch(loop, plan_.problem, plan_.layout, codes, executor);
    });
    if (!failed && (request_ >> kOmitCleanInfoBit & 1)) outputs->reset();
    return failed;
  }

 private:
  // Reads the dtype, the batch and the signature's letters off the inputs.
  Plan plan() {
    STD_TORCH_CHECK(inputs_[0], "torch_linalg_ext: the first operand is missing");
    dtype_ = dtype_index(*inputs_[0]);
    int64_t m = -1, n = -1;
    for (int i = 0; i < signature_.inputs; ++i) {
      if (!inputs_[i]) continue;
      const Signature::Entry& entry = signature_.entries[i];
      broadcast_into(batch_, *inputs_[i], entry.rank);
      const auto sizes = inputs_[i]->sizes();
      for (int d = 0; d < entry.rank; ++d) {
        const int64_t size = sizes[sizes.size() - entry.rank + d];
        if (entry.dims[d]) (entry.dims[d] == 'm' ? m : entry.dims[d] == 'n' ? n : columns_) = size;
      }
    }
    STD_TORCH_CHECK(n >= 0, "torch_linalg_ext: no operand gives the size of the problem");
    int64_t count = 1;
    for (const int64_t size : batch_) count *= size;
    return Plan(request_, dtype_, m < 0 ? n : m, n, columns_, count);
  }

  int64_t cols_of(int i) const {
    return signature_.entries[i].has_columns() ? columns_ : plan_.layout.operands[i].cols;
  }

  ScalarType dtype_of(int i) const {
    const Operand& operand = plan_.layout.operands[i];
    return operand.integer ? ScalarType::Int : kDtypes[dtype_ % 2 + 2 * (operand.parts - 1)];
  }

  void check_input(int i) const {
    const Tensor& input = *inputs_[i];
    const Operand& operand = plan_.layout.operands[i];
    const auto sizes = input.sizes();
    const int64_t* own = sizes.end() - operand.rank;
    STD_TORCH_CHECK(
        (operand.rank < 1 || own[0] == operand.rows) && (operand.rank < 2 || own[1] == cols_of(i)),
        "torch_linalg_ext: an operand has the wrong shape");
    STD_TORCH_CHECK(
        input.scalar_type() == dtype_of(i) && (i == 0 || input.device() == inputs_[0]->device()),
        "torch_linalg_ext: an operand has the wrong dtype or device");
  }

  // Runs all groups but the last as one more batch dimension, and leaves `loop` at the last.
  void run_full_groups(Loop& loop, const Executor& executor) const {
    Loop grouped = loop;
    int64_t strides[kMaxOperands] = {};
    for (int i = 0; i < signature_.count; ++i) {
      if (!signature_.entries[i].has_columns()) continue;
      strides[i] = loop.tensor(i).col_stride * kMaxColumns;
      loop.advance(i, strides[i] * plan_.groups);
    }
    grouped.add_dimension(plan_.groups, strides);
    Problem problem = plan_.problem;
    problem.k = kMaxColumns;
    Layout layout = plan_.typed.layout(problem);
    for (int i = signature_.inputs; i < signature_.count; ++i) {
      if (signature_.entries[i].has_columns()) continue;
      layout.operands[i].wanted = false;  // like `info`, it is left to the last group
      grouped.tensor(i).data = nullptr;
    }
    launch(grouped, problem, layout, nullptr, executor);
  }

  bool launch(Loop& loop, Problem problem, const Layout& layout, int32_t* codes,
              const Executor& executor) const {
    bool failed = false;
    loop.for_each_batch([&](const Batch& batch, const Strided* tensors, int64_t position) {
      Launch launch{problem, layout, batch, {}, codes ? codes + position : nullptr};
      std::copy_n(tensors, layout.count, launch.tensors);
      failed |= plan_.typed.run(launch, executor);
    });
    return failed;
  }

  int64_t request_;
  const Signature& signature_;
  const OptionalTensor* inputs_;
  int dtype_ = 0;
  int64_t columns_ = 0;
  Shape batch_;
  Plan plan_;  // last, because making it sets the others
};

}  // namespace

std::vector<CompiledKernel>& compiled_kernels() {
  static std::vector<CompiledKernel> kernels;
  return kernels;
}

const CompiledKernel& kernel_of(int64_t request) {
  const size_t place = size_t(request % (int64_t(1) << kColumnMajorBit) >> kKernelBit);
  STD_TORCH_CHECK(place < compiled_kernels().size(), "torch_linalg_ext: no such kernel");
  return compiled_kernels()[place];
}

int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

int dtype_index(const Tensor& tensor) {
  static const int32_t codes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                  aoti_torch_dtype_complex64(), aoti_torch_dtype_complex128()};
  return int(std::find(codes, codes + 4, dtype_code(tensor)) - codes);
}

bool run(int64_t request, const OptionalTensor* inputs, OptionalTensor* outputs) {
  return Call(request, inputs).run(outputs);
}

}  // namespace tle
