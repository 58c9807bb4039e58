// The op behind isclose and allclose.
#include <torch/csrc/stable/ops.h>

#include "bindings/ops.h"
#include "compare/comparison.h"

namespace tle {
namespace {

ElementType element_type(ScalarType dtype) {
  // clang-format off
  switch (dtype) {
    case ScalarType::Bool:
    case ScalarType::Byte: return ElementType::kUInt8;
    case ScalarType::UInt16: return ElementType::kUInt16;
    case ScalarType::UInt32: return ElementType::kUInt32;
    case ScalarType::UInt64: return ElementType::kUInt64;
    case ScalarType::Char: return ElementType::kInt8;
    case ScalarType::Short: return ElementType::kInt16;
    case ScalarType::Int: return ElementType::kInt32;
    case ScalarType::Long: return ElementType::kInt64;
    case ScalarType::Half: return ElementType::kHalf;
    case ScalarType::BFloat16: return ElementType::kBFloat16;
    case ScalarType::Float: return ElementType::kFloat;
    case ScalarType::Double: return ElementType::kDouble;
    case ScalarType::ComplexHalf: return ElementType::kComplexHalf;
    case ScalarType::ComplexFloat: return ElementType::kComplexFloat;
    case ScalarType::ComplexDouble: return ElementType::kComplexDouble;
    default: throw std::runtime_error("torch_linalg_ext: no kernel for this dtype");
  }
  // clang-format on
}

ScalarType tolerance_dtype(ElementType type) {
  bool single = false;
  with_element_type(type,
                    [&](auto element) { single = sizeof(Tolerance<decltype(element)>) == 4; });
  return single ? ScalarType::Float : ScalarType::Double;
}

}  // namespace

Tensor compare_tensors(Tensor a, Tensor b, OptionalTensor rtols, OptionalTensor atols, double rtol,
                       double atol, int64_t flags) {
  Comparison c{};
  c.type = element_type(a.scalar_type());
  c.rtol = rtol, c.atol = atol;
  c.equal_nan = flags & 1, c.conjugate = flags & 2, c.reduce = flags & 4;

  std::vector<Tensor> operands{a, b};
  if (rtols && atols) operands.insert(operands.end(), {*rtols, *atols});
  Shape shape;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ScalarType dtype = i < 2 ? a.scalar_type() : tolerance_dtype(c.type);
    STD_TORCH_CHECK(operands[i].scalar_type() == dtype && operands[i].device() == a.device(),
                    "torch_linalg_ext: an operand has the wrong dtype or device");
    broadcast_into(shape, operands[i], 0);
  }
  Loop loop(shape);
  for (const Tensor& operand : operands) loop.add(operand, 0, 1, {});

  Tensor result = allocate(c.reduce ? Shape() : shape, ScalarType::Bool, a);
  if (c.reduce) {
    torch::stable::fill_(result, 1);
    loop.follow_first_tensor();
  }
  with_executor(a, [&](const Executor& executor) {
    loop.for_each_batch([&](const Batch& batch, const Strided* tensors, int64_t position) {
      c.batch = batch;
      c.a = tensors[0], c.b = tensors[1], c.rtols = tensors[2], c.atols = tensors[3];
      c.result = static_cast<bool*>(result.data_ptr()) + (c.reduce ? 0 : position);
      compare(c, executor);
    });
  });
  return result;
}

}  // namespace tle
