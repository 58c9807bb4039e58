// A kernel under the GPU's drivers, on the host, for any size. The build uses this file as it does
// cpu/looped.h.
#pragma once

#include <algorithm>

#include "cuda/drivers.h"
#include "emulator/fibers.h"
#include "launcher/choice.h"

namespace tle {
namespace {

// Registers and shared memory start as NaN, so that a read before the write spoils the result.
template <template <class> class Kernel, class T>
struct Emulated : AnySize<Kernel, T> {
  using S = Real<T>;

  struct Registers {
    S words[kMostThreadWords];
    Registers() { std::fill(std::begin(words), std::end(words), Limits<S>::nan); }
  };
};

template <template <class> class Kernel, class T>
struct EmulatorDriver {
  using S = Real<T>;
  using Sized = Emulated<Kernel, T>;

  template <class Runner>
  static void by_warps(const Launch& launch, int words) {
    for (int64_t first = 0; first < launch.batch.count; first += Runner::kMatrices) {
      std::vector<S> shared(words, Limits<S>::nan);
      run_team(kWarp, first / Runner::kMatrices % 2, [&](FiberTeam whole) {
        Runner::run(FiberWarp(whole), shared.data(), launch, first);
      });
    }
  }

  template <int N>
  static void by_lockstep(const Launch& launch, Group group) {
    if constexpr (N <= lockstep_max<Kernel<T>>) {
      if (group.team_size() > N) return by_lockstep<2 * N>(launch, group);
      by_warps<ByLockstep<Sized, N>>(launch, group.words);
    }
  }

  static void by_teams(const Launch& launch, Group group, bool bidiagonal_only) {
    for (int64_t index = 0; index < launch.batch.count; ++index) {
      std::vector<S> workspace(launch.layout.words, Limits<S>::nan);
      run_team(group.threads, index % 2, [&](FiberTeam team) {
        if (bidiagonal_only && !is_bidiagonal<S>(team, launch, index)) return;
        run_by_team<Sized>(team, workspace.data(), launch, index);
      });
    }
  }

  static bool run(const Launch& launch, const Executor&) {
    const Choice choice = choose<Kernel, T>(launch.problem, launch.layout);
    if (choice.scheme == Scheme::kThread) by_warps<ByThread<Sized>>(launch, choice.group.words);
    if (choice.scheme == Scheme::kLockstep) by_lockstep<kLeastLockstep>(launch, choice.group);
    if (choice.scheme == Scheme::kTeam) by_teams(launch, choice.group, false);
    if (choice.redo.threads) by_teams(launch, choice.redo, true);
    return true;
  }

  static CompiledKernel::Typed typed() {
    return {layout_of<Kernel, T>, scheme_name<Kernel, T>, run};
  }
};

}  // namespace

#define TLE_COMPILE(Kernel, name) \
  const Registration<Kernel, EmulatorDriver> registered_##name(#name)

}  // namespace tle
