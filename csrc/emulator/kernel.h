// A kernel under the GPU's drivers, on the host. The build uses this file as it does cpu/looped.h.
#pragma once

#include <algorithm>

#include "cuda/drivers.h"
#include "emulator/fibers.h"

namespace tle {
namespace {

// Shared memory starts as NaN, so that a read before the write spoils the result.
struct Emulated {
  template <class Runner>
  static void by_warp(const Launch& launch, const Executor&) {
    using S = typename Runner::S;
    for (int64_t first = 0; first < launch.batch.count; first += Runner::kMatrices) {
      std::vector<S> shared(Runner::shared_words(launch.layout), Limits<S>::nan);
      run_team(kWarp, first / Runner::kMatrices % 2, [&](FiberTeam whole) {
        Runner::run(FiberWarp(whole), shared.data(), launch, first);
      });
    }
  }

  template <template <class> class Kernel, class T>
  static void by_team(int team_size, Chosen chosen, const Launch& launch, const Executor&) {
    using S = Real<T>;
    for (int64_t index = 0; index < launch.batch.count; ++index) {
      std::vector<S> workspace(launch.layout.words, Limits<S>::nan);
      run_team(team_size, index % 2, [&](FiberTeam team) {
        run_if_chosen<Kernel, T>(chosen, team, workspace.data(), launch, index);
      });
    }
  }
};

}  // namespace

#define TLE_COMPILE(Kernel, name) \
  const Registration<Kernel, GpuDriver<Emulated>::Of> registered_##name(#name)

}  // namespace tle
