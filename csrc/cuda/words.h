// How the GPU's drivers read and write one word of a tensor.
#pragma once

#include "core/launch.h"

namespace tle {

template <class S>
TLE_FN S* matrix_data(const Launch& launch, int operand, int64_t index) {
  const Strided& tensor = launch.tensors[operand];
  return static_cast<S*>(tensor.data) + tensor.offset(launch.batch, index);
}

template <class S>
TLE_FN S read_word(const Operand& a, const Strided& tensor, int64_t at, int part) {
  if (!tensor.data) return S(0);
  if (a.integer) return S(static_cast<const int32_t*>(tensor.data)[at]);
  const S x = static_cast<const S*>(tensor.data)[at];
  return part && tensor.conjugate ? -x : x;
}

// What a matrix's output holds in the place of x. Adding zero turns -0 into +0, as on the CPU.
template <class S>
TLE_FN S published(S x, S info) {
  return x + (info == 0 ? S(0) : Limits<S>::nan);
}

template <class S>
TLE_FN void write_word(const Operand& a, const Strided& tensor, int64_t at, S x, S info) {
  if (a.integer) {
    static_cast<int32_t*>(tensor.data)[at] = int32_t(x);
  } else {
    static_cast<S*>(tensor.data)[at] = published(x, info);
  }
}

}  // namespace tle
