// Plane rotations (Golub and Van Loan, Matrix Computations, sections 5.1.8 and 8.5.2).
//
// A lane that has converged is given c = 1 and s = 0, which changes nothing but the sign of a zero.
// So no iteration may branch on that sign, and a matrix's result does not depend on its neighbours.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

namespace tle {

// (x, y) <- (c x + s y, conj(c) y - conj(s) x).
template <class T, class C, class S>
TLE_OP void rotate(T& x, T& y, C c, S s) {
  const T old = x;
  x = plus_product(c * old, s, y);
  y = minus_product(conj(c) * y, conj(s), old);
}

// x, negated where `sign` is negative. Either zero counts as positive.
template <class R>
TLE_OP R times_sign(R x, R sign) {
  return select(sign < R(0), -x, x);
}

// The rotation that takes (f, g) to (r, 0). It is exactly the identity when g is zero.
template <class R>
struct Givens {
  R c, s, r;

  TLE_OP Givens(R f, R g) {
    const Scale<R> scale(max(abs(f), abs(g)));
    const auto identity = g == R(0);
    const R x = select(identity, R(1), f * scale.down), y = g * scale.down;
    const R length = sqrt(x * x + y * y);
    c = x / length;
    s = y / length;
    r = select(identity, f, length * scale.up);
  }
};

// No matrix is known to exhaust the sweeps of an iteration, so the tests can ask for none.
enum class Effort { kFull, kNone };

constexpr int allowed(Effort effort, int sweeps) { return effort == Effort::kFull ? sweeps : 0; }

// Convergence is quadratic, and 4 or 5 sweeps are usual. But until it sets in, a sweep can shrink a
// column by an ulp only, and the scales may be 40 such steps apart.
inline constexpr int kMaxJacobiSweeps = 100;

// The rotation by at most 45 degrees that diagonalizes [[a, g], [conj(g), b]] when it is applied to
// the columns; the diagonal becomes (a - shift, b + shift). The identity where `wanted` is false.
// The squares of the entries must be in range.
template <class T>
struct JacobiRotation {
  using R = Real<T>;
  R c, shift;
  T s;

  TLE_OP JacobiRotation(R a, R b, T g, Mask<R> wanted)
      : JacobiRotation((b - a) * R(0.5), g, wanted) {}

  TLE_OP JacobiRotation(R half_gap, T g, Mask<R> wanted) {
    g = select(wanted, g, zero<T>());
    half_gap = select(wanted, half_gap, R(1));
    const R coupling = abs2(g);
    const R w = abs(half_gap) + sqrt(half_gap * half_gap + coupling);
    const R length = sqrt(w * w + coupling);
    c = w / length;
    s = conj(g) / times_sign(-length, half_gap);
    shift = coupling / times_sign(w, half_gap);
  }

  // Turns a quarter further in these lanes, so that the two results change places, and returns the
  // lanes in which it did. Keeping the larger first speeds up a graded matrix (de Rijk, "A
  // one-sided Jacobi algorithm for computing the singular value decomposition on a vector
  // computer", 1989).
  TLE_OP Mask<R> exchange(Mask<R> lanes) {
    const R size = modulus(s);
    lanes = lanes && size > R(Limits<R>::min / Limits<R>::ulp);
    s = select(lanes, s / nonzero(size) * -c, s);
    c = select(lanes, size, c);
    return lanes;
  }
};

// Applies the rotations (c[k], s[k]), first <= k < last, to columns k and k + 1 of a.
template <class Team, class T>
TLE_FN void rotate_columns(Team team, Matrix<T> a, Vector<Real<T>> c, Vector<Real<T>> s, int first,
                           int last) {
  share_in_blocks<T>(team, a.rows, [&](int i, auto height) {
    T carried[height];
    for (int r = 0; r < height; ++r) carried[r] = a(i + r, first);
    for (int k = first; k < last; ++k) {
      const Real<T> cosine = c[k], sine = s[k];
      for (int r = 0; r < height; ++r) {
        T next = a(i + r, k + 1);
        rotate(carried[r], next, cosine, sine);
        a(i + r, k) = carried[r];
        carried[r] = next;
      }
    }
    for (int r = 0; r < height; ++r) a(i + r, last) = carried[r];
  });
  team.sync();
}

}  // namespace tle
