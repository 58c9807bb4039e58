// The sizes at which the kernels change method. Those at which ATen takes over are in
// bindings/plan.cpp. docs/performance.md says how each was chosen.
#pragma once

namespace tle {

enum class Family {
  kDirect,    // a fixed sequence of operations
  kCompound,  // a long one, which is worth unrolling only at the smallest sizes
  kSpectral,  // eigh, svd, pinv
  kSchur,     // eig
};

// Jacobi's methods up to this size; above it, reduction and QR iteration.
inline constexpr int kJacobiEighMax = 4;
inline constexpr int kJacobiSvdMax = 5;

// The CPU runs square matrices from 2x2 to this size through code compiled for that size.
constexpr int cpu_unrolled_max(Family family, bool complex) {
  if (complex) return family == Family::kDirect ? 3 : 0;
  return family == Family::kDirect ? 8 : family == Family::kSpectral ? 6 : 3;
}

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

// More right-hand sides than this are cut into groups, and each group is a problem of its own.
inline constexpr int kMaxColumns = 32;

}  // namespace tle
