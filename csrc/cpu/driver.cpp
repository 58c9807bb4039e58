#include "cpu/driver.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/pages.h"
#include "cpu/transfer.h"

namespace tle {
namespace {

#ifndef TLE_SANITIZED
constexpr int kStackWords = 256;  // a workspace this small is not worth an allocation

// This thread's memory for larger workspaces. It is kept, because fresh pages cost more than a
// pack's arithmetic, and the plan bounds it. Huge pages spare a column's walk the TLB's misses.
void* scratch(size_t bytes) {
  static thread_local std::unique_ptr<void, decltype(&std::free)> memory(nullptr, std::free);
  static thread_local size_t capacity = 0;
  if (bytes > capacity) {
    const size_t unit = bytes > kHugePage / 8 ? kHugePage : 4096,
                 size = (bytes + unit - 1) / unit * unit;
    void* const larger = std::aligned_alloc(unit, size);
    if (!larger) throw std::bad_alloc();
    ask_for_huge_pages(larger, size);
    memory.reset(larger);
    capacity = size;
  }
  return memory.get();
}
#endif

// The fewest packs that repay waking another thread, which takes some 10,000 cycles.
int64_t grain_of(Family family, const Launch& launch) {
  const int64_t weight = family == Family::kSchur ? 32 : family == Family::kSpectral ? 8 : 1;
  const int64_t cycles = weight * (100 + launch.layout.words * (4 + launch.problem.shorter() / 2));
  return std::max<int64_t>(1, 10000 / cycles);
}

template <int N>
struct Codes {
  typedef int32_t Type __attribute__((vector_size(N * sizeof(int32_t))));
};

template <class S>
void store_info(int32_t* target, Pack<S> info, int count) {
  const auto codes = __builtin_convertvector(info.v, typename Codes<kLanes<S>>::Type);
  if (count == kLanes<S>) {
    memcpy(target, &codes, sizeof codes);
  } else {
    for (int lane = 0; lane < count; ++lane) target[lane] = int32_t(info.v[lane]);
  }
}

}  // namespace

int pack_bytes() { return kPackBytes; }

template <class S>
bool run_packs(PackKernel<S> kernel, Family family, const Launch& launch,
               const Executor& executor) {
  constexpr int W = kLanes<S>;
  const Layout& layout = launch.layout;
  Transfer<S> operands[kMaxOperands];
  for (int i = 0; i < layout.count; ++i) {
    if (layout.operands[i].wanted)
      operands[i] = Transfer<S>(layout.operands[i], launch.tensors[i], launch.batch);
  }

  std::atomic<bool> any_failed = false;
  const int64_t packs = (launch.batch.count + W - 1) / W;
  executor.for_ranges(packs, grain_of(family, launch), [&](int64_t begin, int64_t end) {
#ifdef TLE_SANITIZED  // exactly its size, so that a step outside it is seen
    const std::unique_ptr<Pack<S>[]> exact(new Pack<S>[layout.words]);
    Pack<S>* const workspace = exact.get();
#else
    Pack<S> small[kStackWords];
    Pack<S>* const workspace = layout.words <= kStackWords
                                   ? small
                                   : static_cast<Pack<S>*>(scratch(layout.words * sizeof(Pack<S>)));
#endif
    for (int64_t first = begin * W; first < end * W; first += W) {
      const int count = int(std::min<int64_t>(W, launch.batch.count - first));
      for (int i = 0; i < layout.inputs; ++i) operands[i].load(workspace, first, count);
      const Pack<S> info = kernel(workspace, launch.problem);
      if (const auto failed = info != 0; any(failed)) {
        any_failed.store(true, std::memory_order_relaxed);
        for (int i = layout.inputs; i < layout.count; ++i) operands[i].poison(workspace, failed);
      }
      for (int i = layout.inputs; i < layout.count; ++i) operands[i].store(workspace, first, count);
      if (launch.info) store_info(launch.info + first, info, count);
    }
  });
  return any_failed;
}

template bool run_packs(PackKernel<float>, Family, const Launch&, const Executor&);
template bool run_packs(PackKernel<double>, Family, const Launch&, const Executor&);

}  // namespace tle
