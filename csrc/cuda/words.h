// How the GPU's drivers read and write the words of a tensor.
#pragma once

#include "core/batch.h"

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

// Visits an operand row by row, a real part before its imaginary part.
template <class Visit>
TLE_FN void for_each_word(Operand a, Visit visit) {
  TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
      TLE_UNROLL for (int part = 0; part < a.parts; ++part) visit(i, j, part);
    }
  }
}

// A thread's share of the shared memory through which an operand passes. It is odd, which avoids
// bank conflicts.
constexpr int staged_words(Operand a) { return a.words() | 1; }

}  // namespace tle
