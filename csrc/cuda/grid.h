// The bodies of the generated kernels (_cuda/recipes.py). Each strides over its grid, since a batch
// may need more blocks than a grid can have.
#pragma once

#include "cuda/drivers.h"
#include "cuda/warp.h"

namespace tle {

// Each warp takes Runner::kMatrices matrices at a time, with `words` of shared memory.
template <class Runner>
TLE_FN void run_warps(const Launch& launch, int words) {
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp;
  for (int64_t first = (int64_t(blockIdx.x) * warps + warp) * Runner::kMatrices;
       first < launch.batch.count; first += int64_t(gridDim.x) * warps * Runner::kMatrices) {
    Runner::run(WholeWarp(), shared_memory<typename Runner::S>() + warp * words, launch, first);
  }
}

// Each team takes one matrix at a time; with kBidiagonalOnly, only to redo such a matrix.
template <class Sized, bool kBidiagonalOnly>
TLE_FN void run_teams(const Launch& launch) {
  using S = typename Sized::S;
  const int team_size = cuda_team_size(Sized::problem(launch).longer());
  const int teams = blockDim.x / team_size, own = threadIdx.x / team_size;
  S* const workspace = shared_memory<S>() + own * team_words(Sized::words(launch), team_size);
  const WarpTeam team(team_size);
  for (int64_t index = int64_t(blockIdx.x) * teams + own; index < launch.batch.count;
       index += int64_t(gridDim.x) * teams) {
    if (kBidiagonalOnly && !is_bidiagonal<S>(team, launch, index)) continue;
    run_by_team<Sized>(team, workspace, launch, index);
  }
}

}  // namespace tle
