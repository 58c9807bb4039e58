// First steps on an input: find non-finite entries, fill in a triangle, scale.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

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

// Scales a so that its largest entry is near 1. A non-finite matrix becomes zero, so that the
// iterations never see it.
template <class Team, class T>
TLE_FN Normalized<Real<T>> normalize(Team team, Matrix<T> a) {
  const Real<T> largest = largest_entry(team, a);
  const Normalized<Real<T>> result{Scale<Real<T>>(largest), is_finite(largest)};
  assign(team, a, [&](int i, int j) {
    return select(result.finite, a(i, j) * result.scale.down, zero<T>());
  });
  return result;
}

}  // namespace tle
