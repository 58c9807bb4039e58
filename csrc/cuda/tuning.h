// The sizes at which the GPU changes scheme. They follow from counts of registers and instructions
// in nvcc's output, and have not been timed.
#pragma once

#include "core/complex.h"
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

// The kernels that get more than that. Each size adds to the time that nvcc takes.
struct GpuSizes {
  int lockstep = 0;  // problems with no dimension above this get a Lockstep team
  int thread = 0;    // but squares to this size get one thread
  int skinny = 0;    // as do matrices that fit this x kSkinnyLength, either way round,
  int unwanted = 0;  // unless they have one of these options
};

inline constexpr int kSkinnyLength = 8;

template <class Kernel>
inline constexpr GpuSizes gpu_sizes = {};

// For complex matrices, Jacobi's methods take about as many instructions as the QR iterations.
template <class T>
inline constexpr int kRealLockstep = is_complex<T> ? 0 : 32;

// clang-format off
template <class T> struct Solve;
template <class T> struct SolveBackward;
template <class T> struct Inv;
template <class T> struct Det;
template <class T> struct Adjugate;
template <class T> struct Cholesky;
template <class T> struct Qr;
template <class T> struct LuFactor;
template <class T> struct LuSolve;
template <class T> struct SolveTriangular;
template <class T> struct SolveTriangularBackward;
template <class T> struct Eigh;
template <class T> struct Svd;
template <class T> struct Pinv;

template <class T> inline constexpr GpuSizes gpu_sizes<Solve<T>> = {32};
template <class T> inline constexpr GpuSizes gpu_sizes<SolveBackward<T>> = {kRealLockstep<T>};
template <class T> inline constexpr GpuSizes gpu_sizes<Inv<T>> = {32};
template <class T> inline constexpr GpuSizes gpu_sizes<Det<T>> = {32};
template <class T> inline constexpr GpuSizes gpu_sizes<Adjugate<T>> = {kRealLockstep<T>};
template <class T> inline constexpr GpuSizes gpu_sizes<Cholesky<T>> = {32};
template <class T> inline constexpr GpuSizes gpu_sizes<Qr<T>> = {32};
template <class T> inline constexpr GpuSizes gpu_sizes<LuFactor<T>> = {kRealLockstep<T>};
template <class T> inline constexpr GpuSizes gpu_sizes<LuSolve<T>> = {kRealLockstep<T>};
template <class T> inline constexpr GpuSizes gpu_sizes<SolveTriangular<T>> = {kRealLockstep<T>};
template <class T> inline constexpr GpuSizes gpu_sizes<SolveTriangularBackward<T>> = {kRealLockstep<T>};
template <> inline constexpr GpuSizes gpu_sizes<Eigh<float>> = {32, 8};
template <> inline constexpr GpuSizes gpu_sizes<Eigh<double>> = {16};  // 32 would spill registers
template <class T> inline constexpr GpuSizes gpu_sizes<Svd<T>> = {kRealLockstep<T>, 0, sizeof(T) == 4 ? 3 : 0, Svd<T>::kFull};
template <class T> inline constexpr GpuSizes gpu_sizes<Pinv<T>> = {kRealLockstep<T>};

// Golub and Kahan's iteration finds every singular value of a bidiagonal matrix to a few ulps, and
// Jacobi's does not. So after these kernels' Lockstep teams, plain teams redo any such matrix.
template <class Kernel> inline constexpr bool redoes_bidiagonal = false;
template <class T> inline constexpr bool redoes_bidiagonal<Svd<T>> = !is_complex<T>;
template <class T> inline constexpr bool redoes_bidiagonal<Pinv<T>> = !is_complex<T>;
// clang-format on

}  // namespace tle
