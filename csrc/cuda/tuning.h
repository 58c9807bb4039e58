// The sizes at which the GPU changes scheme.
#pragma once

#include "core/tuning.h"

namespace tle {

// A GPU gives square matrices from 2x2 to this size one thread each, and all others a team.
// The limit is where the workspace stops fitting in a thread's registers.
constexpr int cuda_thread_max(Family family, int element_bytes) {
  if (family == Family::kSchur || family == Family::kCompound) return 3;
  if (family == Family::kSpectral) return element_bytes <= 8 ? 4 : 3;
  return element_bytes == 4 ? 8 : element_bytes == 8 ? 5 : 3;
}

// A team has a thread for each row or column, up to a warp.
constexpr int cuda_team_size(int extent) {
  return extent <= 4 ? 4 : extent <= 8 ? 8 : extent <= 16 ? 16 : 32;
}

}  // namespace tle
