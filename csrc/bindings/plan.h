// The one decision on how a call runs: by which scheme of ours, or by ATen.
#pragma once

#include "core/launch.h"

namespace tle {

// The width of this library's SIMD packs; zero if it has none.
int pack_bytes();

struct Plan {
  const char* scheme = nullptr;  // null if the call is left to ATen
  CompiledKernel::Typed typed;
  // Where columns are split: how many full groups precede the last, which `problem` describes.
  int64_t groups = 0;
  Problem problem;
  Layout layout;

  // `dtype` indexes CompiledKernel::typed. The plan never depends on values or on threads.
  Plan(int64_t request, int dtype, int64_t m, int64_t n, int64_t k, int64_t batch);
};

}  // namespace tle
