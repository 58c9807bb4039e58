// The sizes at which the kernels change method. The GPU's are in cuda/tuning.h.
// docs/performance.md says how each was chosen.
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

// Beyond 32x32: how many real matrices ATen gets through while a kernel runs one pack, however
// full, at three sizes. bindings/plan.cpp decides by it. A kernel that is mostly products states
// none, for BLAS wins at these sizes.
struct BreakEven {
  double at_40 = 0, at_64 = 0, at_128 = 0;
};

// Measured. A kernel names the one that is most of its work, and of ATen's, or gives its own.
struct BreakEvens {
  static constexpr BreakEven kSolve{4.5, 6, 9};
  static constexpr BreakEven kSolveBackward{6, 9, 16};
  static constexpr BreakEven kLuFactor{5, 7, 10};
  static constexpr BreakEven kInverse{5, 6.5, 11};
  static constexpr BreakEven kAdjugate{4, 5, 9};
  static constexpr BreakEven kCholesky{3.2, 3.7, 5};
  static constexpr BreakEven kQr{3.5, 4.7, 7.5};
  static constexpr BreakEven kSvd{2.3, 3.2, 7};
  static constexpr BreakEven kEigh{3.5, 4, 7};
  // Also for the kernels of the Schur form, whose fallbacks are loops that cost more than `eig`.
  static constexpr BreakEven kEig{2, 2.5, 4};
};

// More right-hand sides than this are cut into groups, and each group is a problem of its own.
inline constexpr int kMaxColumns = 32;

}  // namespace tle
