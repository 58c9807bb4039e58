// The drivers that give each matrix one thread, which keeps it in registers.
#pragma once

#include "algorithms/registers.h"
#include "cuda/lockstep.h"
#include "cuda/words.h"

namespace tle {

struct OneThread : Solo {};
template <>
inline constexpr bool is_solo<OneThread> = true;
template <>
inline constexpr bool in_registers<OneThread> = true;

// Each thread of a warp runs one N x N matrix in its registers. A dense operand passes through
// shared memory, so that the warp reads and writes consecutive addresses.
template <template <class> class Kernel, class T, int N, int K>
struct ByThread {
  using S = Real<T>;
  static constexpr int kMatrices = kWarp;

  // No option may move an operand of a square problem.
  static constexpr Layout layout() { return layout_of<Kernel, T>({N, N, K, 0}); }

  // A thread's share of the staging memory is odd, which avoids bank conflicts.
  static int shared_words(const Layout&) {
    constexpr Layout all = layout();
    int most = 0;
    for (const Operand& a : all.operands) most = a.words() > most ? a.words() : most;
    return kWarp * (most | 1);
  }

  // Runs matrices first to first + kWarp. Spare threads repeat the last matrix of the batch.
  template <class Warp>
  static TLE_FN void run(Warp warp, S* staging, const Launch& launch, int64_t first) {
    constexpr int words = layout().words;
    const int count = launch.batch.count - first < kWarp ? int(launch.batch.count - first) : kWarp;
    const ByThread self{launch, staging, first, count, warp.rank < count ? warp.rank : count - 1};
    S workspace[words];
    self.load<0>(warp, workspace);
    const S info = run_kernel<Kernel, T>(OneThread(), workspace, {N, N, K, launch.problem.flags});
    self.store<layout().inputs>(warp, workspace, info);
    if (launch.info && warp.rank < count) launch.info[first + warp.rank] = int32_t(info);
  }

  const Launch& launch;
  S* staging;
  int64_t first;
  int count, mine;

  template <int I, class Move>
  TLE_FN void for_each_word(Move move) const {
    constexpr Operand a = layout().operands[I];
    const Strided& tensor = launch.tensors[I];
    TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
      TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
        TLE_UNROLL for (int part = 0; part < a.parts; ++part) {
          move(i * tensor.row_stride + j * tensor.col_stride + part, a.slot(i, j, part), part);
        }
      }
    }
  }

  // Shares out the words of the warp's matrices. In a full warp no word needs a test, so all of a
  // thread's loads can be in flight at once.
  template <int kWords, class Warp, class Move>
  TLE_FN void for_each_staged(Warp warp, Move move) const {
    const auto visit = [&](unsigned e) { move(e, staging[kWords % 2 ? e : e + e / kWords]); };
    if (count == kWarp) {
      TLE_UNROLL for (int turn = 0; turn < kWords; ++turn) visit(warp.rank + turn * kWarp);
    } else {
      TLE_ROLLED for (int e = warp.rank; e < count * kWords; e += kWarp) visit(e);
    }
  }

  template <int I, class Warp>
  TLE_FN void load(Warp warp, S* workspace) const {
    if constexpr (I < layout().inputs) {
      constexpr Operand a = layout().operands[I];
      constexpr int words = a.words(), pitch = words | 1;
      const Strided& tensor = launch.tensors[I];
      if (a.integer || !tensor.data) {
        const int64_t start = tensor.offset(launch.batch, first + mine);
        for_each_word<I>([&](int64_t at, int slot, int) {
          constexpr Operand a = layout().operands[I];
          workspace[slot] = a.integer ? read_word<S>(a, tensor, start + at, 0) : S(0);
        });
      } else {
        const S* source = matrix_data<S>(launch, I, first + mine);
        if (tensor.dense(a)) {
          const S* const all = source - mine * words;
          for_each_staged<words>(warp, [&](int e, S& staged) { staged = all[e]; });
          source = staging + mine * pitch;
        }
        warp.sync();
        for_each_word<I>([&](int64_t at, int slot, int part) {
          workspace[slot] = part && tensor.conjugate ? -source[at] : source[at];
        });
        warp.sync();
      }
      load<I + 1>(warp, workspace);
    }
  }

  template <int I, class Warp>
  TLE_FN void store(Warp warp, const S* workspace, S info) const {
    if constexpr (I < layout().count) {
      constexpr Operand a = layout().operands[I];
      constexpr int words = a.words(), pitch = words | 1;
      const Strided& tensor = launch.tensors[I];
      if constexpr (a.integer) {
        const int64_t start = tensor.offset(launch.batch, first + mine);
        for_each_word<I>([&](int64_t at, int slot, int) {
          constexpr Operand a = layout().operands[I];
          if (tensor.data && warp.rank < count)
            write_word(a, tensor, start + at, workspace[slot], info);
        });
      } else if (tensor.data) {
        const bool dense = tensor.dense(a);
        S* const own = matrix_data<S>(launch, I, first + mine);
        S* const target = dense ? staging + mine * pitch : own;
        if (warp.rank < count) {
          for_each_word<I>(
              [&](int64_t at, int slot, int) { target[at] = published(workspace[slot], info); });
        }
        warp.sync();
        if (dense) {
          S* const all = own - mine * words;
          for_each_staged<words>(warp, [&](int e, S& staged) { all[e] = staged; });
        }
        warp.sync();
      }
      store<I + 1>(warp, workspace, info);
    }
  }
};

// Each thread runs one matrix, padded with zeros to M x N. The kernel's results for that matrix
// must be its results for the given one, padded, as long as it has none of the options kUnwanted.
template <template <class> class Kernel, class T, int M, int N, int kUnwanted>
struct ByPaddedThread {
  using S = Real<T>;
  static constexpr int kMatrices = kWarp;

  static constexpr Layout layout() { return layout_of<Kernel, T>({M, N, 0, 0}); }
  static int shared_words(const Layout&) { return 0; }

  template <class Warp>
  static TLE_FN void run(Warp warp, S*, const Launch& launch, int64_t first) {
    const int64_t index = first + warp.rank;
    if (index >= launch.batch.count) return;
    constexpr int words = layout().words, inputs = layout().inputs, count = layout().count;
    S workspace[words];
    for_each_word<0, inputs>(launch, index, [&](bool present, S* word, int slot, bool negated) {
      workspace[slot] = !present ? S(0) : negated ? -*word : *word;
    });
    const Problem problem{M, N, 0, launch.problem.flags & ~kUnwanted};
    const S info = run_kernel<Kernel, T>(OneThread(), workspace, problem);
    for_each_word<inputs, count>(launch, index, [&](bool present, S* word, int slot, bool) {
      if (present) *word = published(workspace[slot], info);
    });
    if (launch.info) launch.info[index] = int32_t(info);
  }

  // Visits the padded operands I to End.
  template <int I, int End, class Move>
  static TLE_FN void for_each_word(const Launch& launch, int64_t index, Move move) {
    if constexpr (I < End) {
      constexpr Operand a = layout().operands[I];
      static_assert(!a.integer);
      const Strided& tensor = launch.tensors[I];
      const Operand& given = launch.layout.operands[I];
      const int rows = tensor.data ? given.rows : 0;
      S* const data = matrix_data<S>(launch, I, index);
      TLE_UNROLL for (int i = 0; i < a.rows; ++i) {
        TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
          TLE_UNROLL for (int part = 0; part < a.parts; ++part) {
            move(i < rows && j < given.cols,
                 data + i * tensor.row_stride + j * tensor.col_stride + part, a.slot(i, j, part),
                 part && tensor.conjugate);
          }
        }
      }
      for_each_word<I + 1, End>(launch, index, move);
    }
  }
};

}  // namespace tle
