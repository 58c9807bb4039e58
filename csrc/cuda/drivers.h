// Chooses how GPU threads run a kernel. The drivers use nothing of CUDA but a team or a warp and
// its shared memory, so the emulator runs this same source on the host.
#pragma once

#include <algorithm>

#include "cuda/by_team.h"
#include "cuda/by_thread.h"
#include "cuda/schemes/cholesky.h"
#include "cuda/schemes/hermitian_jacobi.h"
#include "cuda/schemes/householder.h"
#include "cuda/schemes/lu.h"
#include "cuda/schemes/one_sided_jacobi.h"
#include "cuda/tuning.h"

namespace tle {

inline constexpr int kMaxTeamBytes = 64 * 1024;  // the shared memory of a block on Turing

template <class Type>
struct Named {
  using Runner = Type;
  const char* scheme;
};

// A Device can start threads: by_warp<Runner>(launch, executor), where each warp takes
// Runner::kMatrices matrices, and by_team<Kernel, T>(team size, chosen, launch, executor).
template <class Device>
struct GpuDriver {
  template <template <class> class Kernel, class T>
  struct Of {
    static constexpr GpuSizes sizes = gpu_sizes<Kernel<T>>;
    static constexpr int thread_max =
        std::max(sizes.thread, cuda_thread_max(Kernel<T>::family, sizeof(T)));
    static constexpr bool has_columns = Kernel<T>::signature.has_columns;

    template <int N, class Use>
    static bool with_skinny(Problem p, Use use) {
      if constexpr (N < 2) {
        return false;
      } else {
        if (p.shorter() != N) return with_skinny<N - 1>(p, use);
        if (p.m == p.n || p.longer() > kSkinnyLength || p.has(sizes.unwanted)) return false;
        using Tall = ByPaddedThread<Kernel, T, kSkinnyLength, N, sizes.unwanted>;
        using Wide = ByPaddedThread<Kernel, T, N, kSkinnyLength, sizes.unwanted>;
        p.m > p.n ? use(Named<Tall>{"thread"}) : use(Named<Wide>{"thread"});
        return true;
      }
    }

    // Takes the smallest team that fits. There is none for sizes whose squares get a thread.
    template <int N, class Use>
    static bool with_lockstep(Problem p, Use use) {
      if constexpr (N < 8 || N <= thread_max) {
        return false;
      } else {
        if (std::max(p.longer(), p.k) > N || p.longer() <= thread_max || p.shorter() == 0)
          return false;
        if (!with_lockstep<N / 2>(p, use)) use(Named<ByLockstep<Kernel, T, N>>{"lockstep"});
        return true;
      }
    }

    // Calls use(Named<Runner>) and returns true if a runner that was compiled for its size takes p.
    template <class Use>
    static bool with_runner(Problem p, Use use) {
      const auto square = [&](auto n, auto k) {
        use(Named<ByThread<Kernel, T, decltype(n)::value, decltype(k)::value>>{"thread"});
      };
      return with_fixed_size<thread_max, has_columns>(p, square) ||
             with_skinny<sizes.skinny>(p, use) || with_lockstep<sizes.lockstep>(p, use);
    }

    static const char* scheme(Problem problem, const Layout& layout) {
      const char* name = "team";
      int words = team_words(layout, kWarp);
      with_runner(problem, [&](auto named) {
        name = named.scheme;
        words = decltype(named)::Runner::shared_words(layout);
      });
      return words * sizeof(Real<T>) <= kMaxTeamBytes ? name : nullptr;
    }

    static bool run(const Launch& launch, const Executor& executor) {
      const auto by_team = [&](Chosen chosen) {
        const int size = cuda_team_size(launch.problem.longer());
        Device::template by_team<Kernel, T>(size, chosen, launch, executor);
      };
      const bool started = with_runner(launch.problem, [&](auto named) {
        using Runner = typename decltype(named)::Runner;
        Device::template by_warp<Runner>(launch, executor);
        if (redoes_bidiagonal<Kernel<T>> && Runner::kMatrices < kWarp) by_team(Chosen::kBidiagonal);
      });
      if (!started) by_team(Chosen::kAll);
      return true;
    }

    static CompiledKernel::Typed typed() { return {layout_of<Kernel, T>, scheme, run}; }
  };
};

}  // namespace tle
