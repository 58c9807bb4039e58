// The plan for a product whose caller only wants speed. Torch multiplies large matrices well, and a
// call of ours costs more to start, so a batch has to be long enough to repay that.
#pragma once

#include "core/launch.h"
#include "kernels/matmul.h"

namespace tle {

// About how many nanoseconds we save on each item. The figures are fitted to one core's timings.
inline int64_t saving_on_cpu(int dtype, Problem p, int64_t k) {
  constexpr Signature signature = Matmul<float>::signature;
  constexpr int kFolded = signature.flag("folded"), kByColumns = signature.flag("by_columns");
  const int64_t m = p.m, n = p.n, work = m * n * k;
  // Torch makes one large product of the whole batch, which is slow only if its rows are short.
  if (p.has(kFolded)) return dtype == 0 && m > 2 && n <= 4 && k <= 8 ? 2 * m : 0;
  if (work < kLeastBlasTerms) return 3 * work + 8 * m * k - (m + k) * n;
  // BLAS is good at dots along memory, as a B by columns gives it, and at complex blocks.
  const bool is_narrow = k == 1 || (n <= 32 && k <= 10 && work <= (dtype == 0 ? 2200 : 1100));
  if (p.has(kByColumns) && !is_narrow) return 0;
  return (dtype < 2 ? work <= 4096 && k <= 32 : work <= 2200 && k <= 3) ? 200 : 0;
}

// Whether this is such a product, and torch is the faster. `p.k` may be that of a group of columns.
inline bool is_product_for_torch(const CompiledKernel& kernel, int dtype, Problem p, int64_t k,
                                 int64_t batch, bool starts_at_once) {
  constexpr Signature signature = Matmul<float>::signature;
  constexpr int kIfFaster = signature.flag("if_faster"), kFolded = signature.flag("folded");
  if (!p.has(kIfFaster) || !kernel.is_product) return false;
  if (int64_t(p.m) * p.n * k == 0) return true;
  // On a GPU, ATen's cost for each item hardly falls below 8x8, and ours does.
  if (!kernel.on_packs) return p.has(kFolded) || p.longer() > 8 || k > 8 || batch < 8192;
  const double start = starts_at_once ? 0 : 9000;  // nanoseconds
  return double(batch) * double(saving_on_cpu(dtype, p, k)) <= start;
}

}  // namespace tle
