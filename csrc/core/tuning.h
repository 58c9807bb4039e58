// The sizes at which the kernels change method. The GPU's are in cuda/tuning.h, and those at
// which ATen takes over in bindings/plan.cpp. docs/performance.md says how each was chosen.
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

// More right-hand sides than this are cut into groups, and each group is a problem of its own.
inline constexpr int kMaxColumns = 32;

}  // namespace tle
