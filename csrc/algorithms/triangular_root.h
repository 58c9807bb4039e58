// The principal square root of an upper triangular matrix (Bjorck and Hammarling, "A Schur method
// for the square root of a matrix", 1983).
#pragma once

#include "algorithms/rotation.h"

namespace tle {

template <class R>
TLE_OP R principal_root(R x) {
  return sqrt(x);
}

template <class R>
TLE_OP Complex<R> principal_root(Complex<R> z) {
  const R larger = sqrt(modulus(z) * R(0.5) + abs(z.re) * R(0.5));
  const R smaller = abs(z.im) / nonzero(R(2) * larger);
  const auto left = z.re < R(0);
  return {select(left, smaller, larger), times_sign(select(left, larger, smaller), z.im)};
}

// The lanes in which a diagonal entry is real and negative.
template <class T>
TLE_FN Mask<Real<T>> meets_branch_cut(Matrix<T> t) {
  using R = Real<T>;
  Mask<R> found = R(0) > R(0);
  TLE_UNROLL for (int i = 0; i < t.rows; ++i) {
    found = found || (imag(t(i, i)) == R(0) && real(t(i, i)) < R(0));
  }
  return found;
}

// For each zero eigenvalue: the root of the noise that it stands for, and how much of an entry in
// its row or column may be noise.
template <class R>
struct Zeros {
  Vector<R> floors, slack;
};

// Overwrites t with its root U in the lanes that are wanted, one superdiagonal at a time.
//
// A t that may be singular comes with its `zeros`. A remainder within their slack is divided by no
// less than their floors. Between two zeros U U = T does not determine the entry. It is then the
// one that gives U the null space of T, as a polynomial in T has: row j of the lower triangle
// receives the z for which (-z, 1) is the null vector of a zero at (j, j). Returns the lanes in
// which such an entry's residual is more than noise, so that zero is a defective eigenvalue.
template <class Team, class T, class MaybeZeros = bool>
TLE_FN Mask<Real<T>> triangular_root(Team team, Matrix<T> t, Mask<Real<T>> wanted,
                                     [[maybe_unused]] MaybeZeros zeros = false) {
  using R = Real<T>;
  constexpr bool kSingular = !std::is_same_v<MaybeZeros, bool>;
  const int n = t.rows;
  TLE_UNROLL for (int i : team.share(0, n)) {
    t(i, i) = select(wanted, principal_root(t(i, i)), t(i, i));
  }
  team.sync();
  R defective = 0;
  TLE_UNROLL for (int distance = 1; distance < n; ++distance) {
    TLE_UNROLL for (int i : team.share(0, n - distance)) {
      const int j = i + distance;
      T rest = t(i, j);
      TLE_UNROLL for (int k = i + 1; k < j; ++k) rest = minus_product(rest, t(i, k), t(k, j));
      T sum = t(i, i) + t(j, j);
      R slack = 0;
      if constexpr (kSingular) {
        const R floor = max(zeros.floors[i], zeros.floors[j]);
        slack = max(zeros.slack[i], zeros.slack[j]);
        sum = select(peak(sum) < floor && peak(rest) < slack, T(floor), sum);
      }
      T entry = rest / Divisor<T>(sum);
      if (kSingular && any(is_zero(t(j, j)))) {
        T image = zero<T>();
        TLE_UNROLL for (int k = i + 1; k < j; ++k) image = plus_product(image, t(i, k), t(j, k));
        const auto free = is_zero(t(i, i)) && is_zero(t(j, j));
        entry = select(free, image, entry);
        defective = select(free && peak(rest) > R(4) * slack, R(1), defective);
        t(j, i) = (entry - image) / Divisor<T>(nonzero(sum));
      }
      t(i, j) = select(wanted, entry, t(i, j));
    }
    team.sync();
  }
  return (kSingular ? team.largest(defective) : defective) > R(0);
}

}  // namespace tle
