// The sizes at which the GPU changes scheme. They follow from counts of registers and instructions
// in the compiler's output, and have not been timed.
#pragma once

#include "core/complex.h"
#include "core/tuning.h"

namespace tle {

// A problem gets one thread if its workspace has no more words than this. Beyond that its registers
// would spill or, as the code is unrolled, it would take too long to compile. A workspace counts
// words that the compiler never needs at the same time, which is why the families differ.
constexpr int cuda_thread_words(Family family, int word_bytes, bool complex) {
  // clang-format off
  constexpr int words[][4] = {
      // float32, float64, complex64, complex128
      {224, 96, 144, 72},    // kDirect
      {176, 96, 144, 72},    // kCompound
      {200, 96, 144, 72},    // kSpectral
      {104, 104, 104, 56}};  // kSchur
  // clang-format on
  return words[int(family)][(word_bytes == 8) + 2 * complex];
}
inline constexpr int kMostThreadWords = 224;
// Its shorter side is limited too, since the work grows faster than the workspace; and each
// operand, since a warp's pass through shared memory together.
inline constexpr int kMostThreadSide = 8, kMostThreadOperand = 128;

inline constexpr int kBlockThreads = 128;  // at most

// A team has a thread for each row or column, up to a warp.
constexpr int cuda_team_size(int extent) {
  return extent <= 4 ? 4 : extent <= 8 ? 8 : extent <= 16 ? 16 : 32;
}

// A larger problem gets a Lockstep team if it has no dimension above this. Only the kernels below
// keep the rules of cuda/lockstep.h.
template <class Kernel>
inline constexpr int lockstep_max = 0;

// For complex matrices, Jacobi's methods take about as many instructions as the QR iterations.
template <class T>
inline constexpr int kRealLockstep = is_complex<T> ? 0 : 32;

// clang-format off
template <class T> struct Solve;
template <class T> struct SolveAdjoint;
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

template <class T> inline constexpr int lockstep_max<Solve<T>> = 32;
template <class T> inline constexpr int lockstep_max<SolveAdjoint<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<SolveBackward<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<Inv<T>> = 32;
template <class T> inline constexpr int lockstep_max<Det<T>> = 32;
template <class T> inline constexpr int lockstep_max<Adjugate<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<Cholesky<T>> = 32;
template <class T> inline constexpr int lockstep_max<Qr<T>> = 32;
template <class T> inline constexpr int lockstep_max<LuFactor<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<LuSolve<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<SolveTriangular<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<SolveTriangularBackward<T>> = kRealLockstep<T>;
template <> inline constexpr int lockstep_max<Eigh<float>> = 32;
template <> inline constexpr int lockstep_max<Eigh<double>> = 16;  // 32 would spill registers
template <class T> inline constexpr int lockstep_max<Svd<T>> = kRealLockstep<T>;
template <class T> inline constexpr int lockstep_max<Pinv<T>> = kRealLockstep<T>;

// Golub and Kahan's iteration finds every singular value of a bidiagonal matrix to a few ulps, and
// Jacobi's does not. So after these kernels' threads or Lockstep teams, plain
// teams redo any such matrix.
template <class Kernel> inline constexpr bool redoes_bidiagonal = false;
template <class T> inline constexpr bool redoes_bidiagonal<Svd<T>> = !is_complex<T>;
template <class T> inline constexpr bool redoes_bidiagonal<Pinv<T>> = !is_complex<T>;
// clang-format on

}  // namespace tle
