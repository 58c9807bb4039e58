// The driver that gives each matrix one thread, which keeps it in registers.
#pragma once

#include "cuda/in_thread.h"
#include "cuda/lockstep.h"

namespace tle {

// Moves the operands of a warp's matrices, `first` to `first + count`. A dense one passes through
// shared memory, so that the warp reads and writes consecutive addresses.
template <class Warp, class S>
struct WarpTransfer {
  Warp warp;
  S* staging;
  const Batch& batch;
  int64_t first;
  int count;
  int mine = warp.rank < count ? warp.rank : count - 1;  // spare threads repeat the last matrix

  TLE_FN void load(Operand a, const Strided& tensor, S* workspace) const {
    const int64_t start = tensor.offset(batch, first + mine);
    if (a.integer || !tensor.data) {
      for_each_word(a, [&](int i, int j, int part) {
        workspace[a.slot(i, j, part)] =
            a.integer ? read_word<S>(a, tensor, start + tensor.at(i, j), 0) : S(0);
      });
      return;
    }
    const S* source = static_cast<const S*>(tensor.data) + start;
    if (tensor.dense(a)) {
      const S* const all = source - mine * a.words();
      for_each_staged(a.words(), [&](int e, S& staged) { staged = all[e]; });
      source = staging + mine * staged_words(a);
    }
    warp.sync();
    for_each_word(a, [&](int i, int j, int part) {
      const S x = source[tensor.at(i, j) + part];
      workspace[a.slot(i, j, part)] = part && tensor.conjugate ? -x : x;
    });
    warp.sync();
  }

  TLE_FN void store(Operand a, const Strided& tensor, const S* workspace, S info) const {
    if (!a.wanted || !tensor.data) return;
    const int64_t start = tensor.offset(batch, first + mine);
    if (a.integer) {
      int32_t* const target = static_cast<int32_t*>(tensor.data) + start;
      if (warp.rank >= count) return;
      for_each_word(a, [&](int i, int j, int) {
        target[tensor.at(i, j)] = int32_t(workspace[a.slot(i, j, 0)]);
      });
      return;
    }
    const bool dense = tensor.dense(a);
    S* const own = static_cast<S*>(tensor.data) + start;
    S* const target = dense ? staging + mine * staged_words(a) : own;
    if (warp.rank < count) {
      for_each_word(a, [&](int i, int j, int part) {
        target[tensor.at(i, j) + part] = published(workspace[a.slot(i, j, part)], info);
      });
    }
    warp.sync();
    if (dense) {
      S* const all = own - mine * a.words();
      for_each_staged(a.words(), [&](int e, S& staged) { all[e] = staged; });
    }
    warp.sync();
  }

  // Shares out the words of the warp's matrices. In a full warp no word needs a test, so all of a
  // thread's loads can be in flight at once.
  template <class Move>
  TLE_FN void for_each_staged(int words, Move move) const {
    const auto visit = [&](unsigned e) { move(e, staging[words % 2 ? e : e + e / words]); };
    if (count == kWarp) {
      TLE_UNROLL for (int turn = 0; turn < words; ++turn) visit(warp.rank + turn * kWarp);
    } else {
      TLE_ROLLED for (int e = warp.rank; e < count * words; e += kWarp) visit(e);
    }
  }
};

// Each thread of a warp runs one matrix in its registers.
template <class Sized>
struct ByThread {
  using S = typename Sized::S;
  static constexpr int kMatrices = kWarp;

  // Runs matrices first to first + kWarp.
  template <class Warp>
  static TLE_FN void run(Warp warp, S* staging, const Launch& launch, int64_t first) {
    const int count = launch.batch.count - first < kWarp ? int(launch.batch.count - first) : kWarp;
    const WarpTransfer<Warp, S> transfer{warp, staging, launch.batch, first, count};
    typename Sized::Registers workspace;
    for_each_operand<Sized, 0, Sized::kInputs>(
        launch, [&](Operand a, const Strided& tensor)
                    TLE_INLINED { transfer.load(a, tensor, workspace.words); });
    const S info = Sized::run(OneThread(), workspace.words, Sized::problem(launch));
    for_each_operand<Sized, Sized::kInputs, Sized::kOperands>(
        launch, [&](Operand a, const Strided& tensor)
                    TLE_INLINED { transfer.store(a, tensor, workspace.words, info); });
    if (launch.info && warp.rank < count) launch.info[first + warp.rank] = int32_t(info);
  }
};

}  // namespace tle
