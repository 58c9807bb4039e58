// The two ways in which GPU threads run a kernel. They use nothing of CUDA but a team and its
// shared memory, so the emulator runs this same source on the host.
#pragma once

#include "core/launch.h"
#include "core/team.h"
#include "cuda/tuning.h"

namespace tle {

inline constexpr int kWarp = 32;
inline constexpr int kMaxTeamBytes = 64 * 1024;  // the shared memory of a block on Turing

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
  return info == 0 ? x + S(0) : Limits<S>::nan;
}

template <class S>
TLE_FN void write_word(const Operand& a, const Strided& tensor, int64_t at, S x, S info) {
  if (a.integer) {
    static_cast<int32_t*>(tensor.data)[at] = int32_t(x);
  } else {
    static_cast<S*>(tensor.data)[at] = published(x, info);
  }
}

// Calls move(position in the tensor, slot in the workspace, part) for every word of a matrix, with
// neighbouring members on neighbouring addresses.
template <class Team, class Move>
TLE_FN void share_words(Team team, const Operand& a, const Strided& tensor, Move move) {
  const bool by_columns = tensor.row_stride < tensor.col_stride;
  const unsigned inner = by_columns ? a.rows : a.cols;
  for (int word : team.share(0, a.words())) {
    const unsigned part = word & (a.parts - 1), entry = word >> (a.parts - 1);
    const int i = by_columns ? entry % inner : entry / inner;
    const int j = by_columns ? entry / inner : entry % inner;
    move(i * tensor.row_stride + j * tensor.col_stride + part, a.slot(i, j, part), part);
  }
}

// A team runs matrix `index`, with layout.words of shared memory as its workspace.
template <template <class> class Kernel, class T, class Team>
TLE_FN void run_by_team(Team team, Real<T>* workspace, const Launch& launch, int64_t index) {
  using S = Real<T>;
  const Layout& layout = launch.layout;
  TLE_UNROLL for (int k = 0; k < kMaxOperands; ++k) {
    if (k >= layout.inputs) continue;
    const Operand& a = layout.operands[k];
    const Strided& tensor = launch.tensors[k];
    const int64_t start = tensor.offset(launch.batch, index);
    share_words(team, a, tensor, [&](int64_t at, int slot, int part) {
      workspace[slot] = read_word<S>(a, tensor, start + at, part);
    });
  }
  team.sync();
  const S info = run_kernel<Kernel, T>(team, workspace, launch.problem);
  TLE_UNROLL for (int k = 0; k < kMaxOperands; ++k) {
    if (k < layout.inputs || k >= layout.count || !layout.operands[k].wanted) continue;
    const Operand& a = layout.operands[k];
    const Strided& tensor = launch.tensors[k];
    const int64_t start = tensor.offset(launch.batch, index);
    share_words(team, a, tensor, [&](int64_t at, int slot, int) {
      write_word(a, tensor, start + at, workspace[slot], info);
    });
  }
  if (launch.info && team.leader()) launch.info[index] = int32_t(info);
  team.sync();
}

// Each thread of a warp runs one N x N matrix in its registers. A dense operand passes through
// shared memory, so that the warp reads and writes consecutive addresses.
template <template <class> class Kernel, class T, int N, int K>
struct ByThread {
  using S = Real<T>;

  // No option may move an operand of a square problem.
  static constexpr Layout layout() { return layout_of<Kernel, T>({N, N, K, 0}); }

  // A thread's share of the staging memory is odd, which avoids bank conflicts.
  static constexpr int staging_words() {
    int most = 0;
    const Layout all = layout();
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
    const S info = run_kernel<Kernel, T>(Solo(), workspace, {N, N, K, launch.problem.flags});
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

  // Shares out the words of the warp's matrices. Unrolling keeps many of a thread's loads in
  // flight.
  template <int kWords, class Warp, class Move>
  TLE_FN void for_each_staged(Warp warp, Move move) const {
    TLE_UNROLL for (int turn = 0; turn < kWords; ++turn) {
      const unsigned e = warp.rank + turn * kWarp;
      if (e < unsigned(count * kWords)) move(e, staging[e / kWords * (kWords | 1) + e % kWords]);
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

// Chooses between the two, for a Device that can start threads: by_thread<ByThread<...>>(launch,
// executor) and by_team<Kernel, T>(team size, launch, executor).
template <class Device>
struct GpuDriver {
  template <template <class> class Kernel, class T>
  struct Of {
    template <class Use>
    static bool with_thread_size(Problem problem, Use use) {
      constexpr int largest = cuda_thread_max(Kernel<T>::family, sizeof(T));
      return with_fixed_size<largest, Kernel<T>::signature.has_columns>(problem, use);
    }

    static const char* scheme(Problem problem, const Layout& layout) {
      if (with_thread_size(problem, [](auto, auto) {})) return "thread";
      return (layout.words + 2 * kWarp) * sizeof(Real<T>) <= kMaxTeamBytes ? "team" : nullptr;
    }

    static bool run(const Launch& launch, const Executor& executor) {
      const bool small = with_thread_size(launch.problem, [&](auto n, auto k) {
        using Runner = ByThread<Kernel, T, decltype(n)::value, decltype(k)::value>;
        Device::template by_thread<Runner>(launch, executor);
      });
      if (!small) {
        Device::template by_team<Kernel, T>(cuda_team_size(launch.problem.longer()), launch,
                                            executor);
      }
      return true;
    }

    static CompiledKernel::Typed typed() { return {layout_of<Kernel, T>, scheme, run}; }
  };
};

}  // namespace tle
