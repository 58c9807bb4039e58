// When a backward pass may follow, equal values are parted by rounding, and their vectors are
// stirred. torch_linalg_ext/_formulas/parting.py is the same rule, and gives the reason for it.
#pragma once

#include "algorithms/ties.h"
#include "core/team.h"

namespace tle {

// Sorted values. Of equal ones, all but the outermost take the next number towards zero, unless
// that is 1.
template <class Team, class R>
TLE_FN void part_equal(Team team, Vector<R> values, bool ascending) {
  team.sync();  // the others may still be looking for ties to stir
  if (team.leader()) {
    Mask<R> equals_previous = R(0) > R(0);
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      const R x = values[i];
      const Mask<R> equals_next = i + 1 < values.size ? x == values[i + 1] : R(0) > R(0);
      const Mask<R> rises = ascending ? x > R(0) : R(0) > R(0);
      const Mask<R> moves = (rises && equals_next) || (!rises && equals_previous);
      values[i] = select(moves && x != R(1 + Limits<R>::ulp), x * R(1 - Limits<R>::ulp / 2), x);
      equals_previous = equals_next;
    }
  }
  team.sync();
}

// Complex values in any order. Each moves by two or four ulps, according to how many later ones
// equal it.
template <class Team, class R>
TLE_FN void part_equal(Team team, Vector<Complex<R>> values) {
  if (team.leader()) {
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      R steps = 0;
      TLE_UNROLL for (int j = i + 1; j < values.size; ++j) {
        const auto equal = values[i].re == values[j].re && values[i].im == values[j].im;
        steps = select(equal, select(steps == R(2), R(0), steps + R(1)), steps);
      }
      values[i] = values[i] * (R(1) - steps * R(2 * Limits<R>::ulp));
    }
  }
  team.sync();
}

// Weights with no pattern that a cotangent is likely to share. Neighbours have opposite signs.
template <class T>
TLE_OP T stirring_weight(int j, int salt) {
  using R = Real<T>;
  const auto part = [&](int step) {
    return R(Scalar<R>((j % 2 ? 1 : -1) * (251 + (j % 251 + 1) * (157 * (j % 251) + step) % 251)) /
             251);
  };
  if constexpr (is_complex<T>) {
    return T(part(salt), part(salt + 53));
  } else {
    return part(salt);
  }
}

template <class T>
TLE_FN Real<T> count_zeros(Vector<T> values) {
  using R = Real<T>;
  R count = 0;
  TLE_UNROLL for (int j = 0; j < values.size; ++j) {
    count = count + select(is_zero(values[j]), R(1), R(0));
  }
  return count;
}

inline constexpr int kSalt = 29, kOtherSalt = 101;

// Turns the orthonormal vectors of equal values a little into each other.
template <class Team, class T, class R>
TLE_FN void stir_equal(Team team, Vector<R> values, Matrix<T> v, bool conjugated = false) {
  if (!anywhere(team, has_close_neighbours(values, R(0)))) return;
  TLE_UNROLL for (int j = 1; j < values.size; ++j) {
    R count = 0;
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      count = count + select(values[i] == values[j], R(1), R(0));
    }
    TLE_UNROLL for (int i = 0; i < j; ++i) {
      const Mask<R> equal = values[i] == values[j];
      if (!any(equal)) continue;
      const T weight = stirring_weight<T>(j * (j - 1) / 2 + i, kSalt);
      const T turn = (conjugated ? conj(weight) : weight) * (root_ulp<R>() * sqrt(R(2) / count));
      TLE_UNROLL for (int k : team.share(0, v.rows)) {
        const T x = v(k, i), y = v(k, j);
        v(k, i) = select(equal, x - y * conj(turn), x), v(k, j) = select(equal, y + x * turn, y);
      }
    }
  }
  team.sync();
}

// For u diag(s) w^T, where u is the longer. Its vectors of zeros turn again, with any extra
// vectors, or else out of the span. `along` is scratch.
template <class Team, class T, class R>
TLE_FN void stir_singular(Team team, Vector<R> s, Matrix<T> u, Matrix<T> w, Vector<T> along) {
  stir_equal(team, s, u);
  stir_equal(team, s, w, true);
  const R zeros = count_zeros(s), angle = root_ulp<R>() / (zeros + R(u.cols - s.size));
  if (!anywhere(team, zeros > R(0))) return;
  const bool is_thin = u.rows > u.cols;
  const auto is_null = [&](int j) { return j < s.size ? s[j] == R(0) : zeros > R(0); };
  const auto target = [&](int i) { return stirring_weight<T>(i, kSalt) / sqrt(R(u.rows)); };
  if (is_thin) {
    assign(team, along.as_column(), [&](int j, int) {
      T sum = zero<T>();
      TLE_UNROLL for (int i = 0; i < u.rows; ++i) sum = sum + conj(u(i, j)) * target(i);
      return sum;
    });
  }
  TLE_UNROLL for (int i : team.share(0, u.rows)) {
    T plain = zero<T>(), weighted = is_thin ? target(i) : zero<T>();
    TLE_UNROLL for (int j = 0; j < u.cols; ++j) {
      const T entry = select(is_null(j), u(i, j), zero<T>());
      plain = plain + entry, weighted = weighted + entry * stirring_weight<T>(j, kOtherSalt);
      if (is_thin) weighted = minus_product(weighted, u(i, j), along[j]);
    }
    TLE_UNROLL for (int j = 0; j < u.cols; ++j) {
      const T turn = weighted - plain * conj(stirring_weight<T>(j, kOtherSalt));
      u(i, j) = select(is_null(j), u(i, j) + turn * angle, u(i, j));
    }
  }
  team.sync();
}

// Vectors that need not be orthogonal, of a matrix of type T. Only those of zeros are stirred, and
// their lengths change.
template <class T, class Team, class R>
TLE_FN void stir_general(Team team, Vector<Complex<R>> values, Matrix<Complex<R>> v) {
  using C = Complex<R>;
  const R count = count_zeros(values);
  if (!anywhere(team, count > R(1))) return;
  const auto is_null = [&](int j) { return count > R(1) && is_zero(values[j]); };
  TLE_UNROLL for (int i : team.share(0, v.rows)) {
    C sum = zero<C>();
    TLE_UNROLL for (int j = 0; j < v.cols; ++j) sum = sum + select(is_null(j), v(i, j), zero<C>());
    sum = sum * (root_ulp<R>() / count);
    TLE_UNROLL for (int j = 0; j < v.cols; ++j) {
      v(i, j) = select(is_null(j), v(i, j) + sum * stirring_weight<T>(j, kSalt), v(i, j));
    }
  }
  team.sync();
}

}  // namespace tle
