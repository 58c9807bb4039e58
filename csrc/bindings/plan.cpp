#include "bindings/plan.h"

#include <algorithm>
#include <cmath>

#include "bindings/ops.h"
#include "bindings/product_plan.h"

namespace tle {
namespace {

// Every backend takes operands of up to this many entries. The CPU may take larger ones.
constexpr int64_t kOwnedEntries = 32 * 32, kMostEntries = 128 * 128;

// Whether the CPU's kernel beats ATen on a problem beyond kOwnedEntries, with k columns in all.
bool is_faster(const CompiledKernel& kernel, int dtype, Problem p, int64_t k, int64_t batch,
               bool is_routed) {
  const auto [at_40, at_64, at_128] = kernel.break_even;
  if (at_40 == 0 || batch == 0 || p.shorter() == 0) return false;
  const double size = std::sqrt(double(p.m) * p.n);
  double needed = size < 64 ? at_40 + (at_64 - at_40) * (size - 40) / 24
                            : at_64 + (at_128 - at_64) * (size - 64) / 64;
  needed *= dtype >= 2 ? 1.3 : 1;
  // A skinny matrix has less arithmetic for each entry moved, and BLAS is quick on many columns.
  needed *= (1 + 0.45 * std::log2(double(p.longer()) / p.shorter())) * (1 + (k > 1 ? k / 40.0 : 0));
  const int64_t lanes = pack_bytes() / (dtype % 2 ? 8 : 4), packs = (batch + lanes - 1) / lanes;
  // Our checks around ATen, in matrices.
  const double handover = is_routed ? 0 : 1.5 * (40 / size) * (40 / size);
  return batch + handover >= needed * packs;
}

int64_t most_entries(const Layout& layout) {
  int64_t most = 0;
  for (int i = 0; i < layout.count; ++i) {
    const Operand& a = layout.operands[i];
    if (a.wanted) most = std::max(most, int64_t(a.rows) * a.cols);
  }
  return most;
}

}  // namespace

Plan::Plan(int64_t request, int dtype, int64_t m, int64_t n, int64_t k, int64_t batch) {
  const CompiledKernel& kernel = kernel_of(request);
  STD_TORCH_CHECK(0 <= dtype && dtype < 4, "torch_linalg_ext: no kernel for this dtype");
  typed = kernel.typed[dtype];
  // The last group has at least one column, if there is any: it is the one that sets `info`.
  if (kernel.signature.split == Split::kColumns && k > 0) groups = (k - 1) / kMaxColumns;
  const int64_t widest = groups > 0 ? kMaxColumns : k;
  if (std::max({m, n, widest}) > kMostEntries / 2) return;  // keeps the layout within an int

  problem = {int(m), int(n), int(widest), int(request & ((1 << kMaxOptions) - 1))};
  if (!(request >> kInsistBit & 1) &&
      is_product_for_torch(kernel, dtype, problem, k, batch, request >> kAtOnceBit & 1))
    return;
  if (kernel.is_product) problem.flags = 0;  // they are for the plan alone
  layout = typed.layout(problem);
  const int64_t entries = std::max({most_entries(layout), m, n});
  const bool wanted = entries <= kOwnedEntries ||
                      (kernel.on_packs && entries <= kMostEntries &&
                       (request >> kInsistBit & 1 ||
                        is_faster(kernel, dtype, problem, k, batch, request >> kRoutedBit & 1)));
  if (!wanted || !typed.scheme(problem, layout)) return;
  if (groups > 0) {
    problem.k = int(k - groups * kMaxColumns);
    layout = typed.layout(problem);
  }
  scheme = typed.scheme(problem, layout);
}

}  // namespace tle
