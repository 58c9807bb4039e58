// One call of isclose or allclose: what the bindings tell a backend.
#pragma once

#include "algorithms/closeness.h"
#include "core/batch.h"

namespace tle {

// clang-format off
enum class ElementType {
  kUInt8, kUInt16, kUInt32, kUInt64, kInt8, kInt16, kInt32, kInt64,
  kHalf, kBFloat16, kFloat, kDouble, kComplexHalf, kComplexFloat, kComplexDouble,
};

// Calls use(E()) with the C++ type of the elements.
template <class Use>
void with_element_type(ElementType type, Use use) {
  switch (type) {
    case ElementType::kUInt8: return use(uint8_t());
    case ElementType::kUInt16: return use(uint16_t());
    case ElementType::kUInt32: return use(uint32_t());
    case ElementType::kUInt64: return use(uint64_t());
    case ElementType::kInt8: return use(int8_t());
    case ElementType::kInt16: return use(int16_t());
    case ElementType::kInt32: return use(int32_t());
    case ElementType::kInt64: return use(int64_t());
    case ElementType::kHalf: return use(Half());
    case ElementType::kBFloat16: return use(BFloat16());
    case ElementType::kFloat: return use(float());
    case ElementType::kDouble: return use(double());
    case ElementType::kComplexHalf: return use(ComplexHalf());
    case ElementType::kComplexFloat: return use(Complex<float>());
    case ElementType::kComplexDouble: return use(Complex<double>());
  }
}
// clang-format on

struct Comparison {
  ElementType type;
  Batch batch;
  Strided a, b, rtols, atols;  // the tolerances' data is null when they are numbers
  double rtol, atol;
  bool equal_nan;
  bool conjugate;  // compare conj(a) with b
  bool reduce;     // clear result[0] if any pair is not close, instead of writing every answer
  bool* result;

  template <class E>
  TLE_OP E left(E x) const {
    if constexpr (std::is_same_v<E, ComplexHalf>) {
      if (conjugate) x.im.bits ^= 0x8000;
    } else if constexpr (is_complex<E>) {
      if (conjugate) x.im = -x.im;
    }
    return x;
  }
};

struct Executor;
void compare(const Comparison& comparison, const Executor& executor);

}  // namespace tle
