// First steps on an input: find non-finite entries, fill in a triangle, scale.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

// Marks a function that few matrices need, so that the host's code for fixed sizes shares one copy.
// It takes its views by value: a reference would make its caller keep them in memory.
#ifdef __CUDACC__
#define TLE_RARE TLE_FN
#else
#define TLE_RARE __attribute__((noinline))
#endif

namespace tle {

enum class Part { kAll, kLower };

// The largest peak in part of a; not finite if an entry is not. Ends with a barrier, so that the
// caller may overwrite what was read.
template <class Team, class T>
TLE_FN Real<T> largest_entry(Team team, Matrix<T> a, Part part = Part::kAll) {
  Real<T> largest = 0;
  TLE_UNROLL for (int i : team.share(0, a.rows)) {
    const int end = part == Part::kAll ? a.cols : i + 1;
    TLE_UNROLL for (int j = 0; j < end; ++j) largest = max_or_nan(largest, peak(a(i, j)));
  }
  largest = team.largest(largest);
  team.sync();
  return largest;
}

// The largest peak of a finite vector.
template <class T>
TLE_FN Real<T> largest_of(Vector<T> x) {
  Real<T> largest = 0;
  TLE_UNROLL for (int i = 0; i < x.size; ++i) largest = max(largest, peak(x[i]));
  return largest;
}

// A rotation by nothing leaves signs on zeros that depend on the neighbouring lanes, and they would
// steer a reflector.
template <class Team, class T>
TLE_FN void clear_signs_of_zeros(Team team, Matrix<T> a) {
  assign(team, a, [&](int i, int j) { return a(i, j) + zero<T>(); });
}

// Makes a the Hermitian matrix that its lower triangle stands for.
template <class Team, class T>
TLE_FN void mirror_lower(Team team, Matrix<T> a) {
  TLE_UNROLL for (int i : team.share(0, a.rows)) {
    TLE_UNROLL for (int j = 0; j < i; ++j) a(j, i) = conj(a(i, j));
    a(i, i) = T(real(a(i, i)));
  }
  team.sync();
}

template <class R>
struct Normalized {
  Scale<R> scale;
  Mask<R> finite;
};

// The iterations take a matrix of moderate norm: its largest entry lies between about 1 and this.
// Here the square of the norm is still in range, and that leaves the most room for small entries:
// their squares underflow 34 decades below the largest in float.
template <class R>
inline constexpr Scalar<R> kModerate = 0x1p-13 / Limits<R>::root_min;

// Scales a so that its largest entry is near `target`, a power of two that is at least 1, or as
// near as one factor can bring it. A non-finite matrix becomes zero, so that the iterations never
// see it.
template <class Team, class T>
TLE_FN Normalized<Real<T>> normalize(Team team, Matrix<T> a, Scalar<Real<T>> target = 1) {
  using R = Real<T>;
  const R largest = largest_entry(team, a);
  const R excess = target == 1 ? largest : max(largest, R(Limits<R>::min * target)) * R(1 / target);
  const Normalized<R> result{Scale<R>(excess), is_finite(largest)};
  assign(team, a, [&](int i, int j) {
    return select(result.finite, a(i, j) * result.scale.down, zero<T>());
  });
  return result;
}

}  // namespace tle
