// What the SVD iteration needs to keep the small values of an ill-conditioned bidiagonal matrix,
// with the diagonal d and the superdiagonal e (Demmel and Kahan, "Accurate singular values of
// bidiagonal matrices", 1990). A shift costs every value an ulp of the largest, so a block that is
// ill-conditioned gets sweeps without one, which subtract nothing. All of this is serial.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/rotation.h"
#include "algorithms/window.h"

namespace tle {

// A block whose least value is below this share of its largest is ill-conditioned.
template <class R>
inline constexpr Scalar<R> kDelicate = sizeof(Scalar<R>) == 4 ? 0x1p-13 : 0x1p-22;

// A step of the recurrence whose least term estimates the least singular value, to sqrt(n).
template <class R>
TLE_OP R next_estimate(R estimate, R coupling, R diagonal) {
  return abs(diagonal) * select(coupling == R(0), R(1), estimate / (estimate + abs(coupling)));
}

template <class R>
TLE_FN Mask<R> is_ill_conditioned(const Window<R>& window, Vector<R> d, Vector<R> e) {
  R estimate = 0, least = Limits<R>::max, largest = 0;
  for (int k = window.first; k < window.last; ++k) {
    const auto inside = window.rotates(k);
    const R current = select(window.starts_at(k), abs(d[k]), estimate);
    estimate = next_estimate(current, e[k], d[k + 1]);
    least = select(inside, min(least, min(current, estimate)), least);
    largest = select(inside, max(largest, max(max(abs(d[k]), abs(d[k + 1])), abs(e[k]))), largest);
  }
  return least < largest * R(kDelicate<R>);
}

// Zeroes the entries of e, before `last`, that move no singular value by more than some ulps of
// itself. The floor keeps the squares of a well-conditioned block in range.
template <class R>
TLE_RARE void deflate_relatively(Vector<R> d, Vector<R> e, int last, Mask<R> chosen) {
  const R tolerance = 2 * Limits<R>::ulp, floor = Limits<R>::root_min / kDelicate<R>;
  R estimate = abs(d[0]);
  for (int k = 0; k < last; ++k) {
    const R beside = select(e[k + 1] == R(0), max(estimate, abs(d[k + 1])), estimate);
    e[k] = select(chosen && abs(e[k]) <= tolerance * beside + floor, R(0), e[k]);
    estimate = next_estimate(estimate, e[k], d[k + 1]);
  }
}

// The rotations of one sweep, for the left and for the right vectors.
template <class R>
struct SweepRotations {
  Vector<R> left_c, left_s, right_c, right_s;
};

// One sweep over the window. The rotations of the lanes that have no window are left as they are.
template <class R>
TLE_RARE void chase_without_shift(Window<R> window, Vector<R> d, Vector<R> e,
                                  SweepRotations<R> kept) {
  R right_c = 1, left_c = 1, left_s = 0;
  for (int k = window.first; k < window.last; ++k) {
    const auto starts = window.starts_at(k), moves = window.rotates(k);
    const auto ends = window.hi == R(k + 1);
    const Givens<R> right(d[k] * select(starts, R(1), right_c), e[k]);
    const Givens<R> left(right.r * select(starts, R(1), left_c), d[k + 1] * right.s);
    if (k > window.first) e[k - 1] = select(moves && !starts, left_s * right.r, e[k - 1]);
    right_c = right.c, left_c = left.c, left_s = left.s;
    const R corner = d[k + 1] * right_c;
    d[k] = select(moves, left.r, d[k]);
    d[k + 1] = select(ends, corner * left_c, d[k + 1]);
    e[k] = select(ends, corner * left_s, e[k]);
    kept.left_c[k] = select(moves, left.c, kept.left_c[k]);
    kept.left_s[k] = select(moves, left.s, kept.left_s[k]);
    kept.right_c[k] = select(moves, right.c, kept.right_c[k]);
    kept.right_s[k] = select(moves, right.s, kept.right_s[k]);
  }
}

}  // namespace tle
