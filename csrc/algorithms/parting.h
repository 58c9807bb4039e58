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
// equal it. Then a 1 that is near another value takes the next number below.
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
    R near_one = 0;
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      const R distance = max(abs(values[i].re - R(1)), abs(values[i].im));
      near_one = near_one + select(distance < root_ulp<R>(), R(1), R(0));
    }
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      const auto moves = near_one > R(1) && values[i].re == R(1) && values[i].im == R(0);
      values[i].re = select(moves, R(1 - Limits<R>::ulp / 2), values[i].re);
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
inline constexpr int kAlikeUlps = 12;

template <class R>
TLE_OP Mask<R> are_alike(R x, R y) {
  return abs(x - y) <= min(abs(x), abs(y)) * R(kAlikeUlps * Limits<R>::ulp);
}

// Turns the orthonormal vectors of sorted values that are alike a little into each other. The turns
// lengthen a vector by a few ulps, which is taken off at once so that it is rounded only once.
template <class Team, class T, class R>
TLE_FN void stir_alike(Team team, Vector<R> values, Matrix<T> v, bool conjugated = false) {
  Mask<R> wanted = R(0) > R(0);
  TLE_UNROLL for (int j = 1; j < values.size; ++j) {
    wanted = wanted || are_alike(values[j - 1], values[j]);
  }
  if (!anywhere(team, wanted)) return;
  const auto weight_of = [&](int i, int j) {
    const T weight = stirring_weight<T>(i < j ? j * (j - 1) / 2 + i : i * (i - 1) / 2 + j, kSalt);
    return conjugated ? conj(weight) : weight;
  };
  TLE_UNROLL for (int j = 0; j < values.size; ++j) {
    R count = 1, squares = 0;
    TLE_UNROLL for (int i = 0; i < values.size; ++i) {
      const Mask<R> alike = are_alike(values[i], values[j]);
      if (i == j || !any(alike)) continue;
      count = count + select(alike, R(1), R(0));
      squares = squares + select(alike, abs2(weight_of(i, j)), R(0));
    }
    const R shrink = R(1) - squares / count * R(Limits<R>::ulp);
    TLE_UNROLL for (int k : team.share(0, v.rows)) v(k, j) = v(k, j) * shrink;
    TLE_UNROLL for (int i = 0; i < j; ++i) {
      const Mask<R> alike = are_alike(values[i], values[j]);
      if (!any(alike)) continue;
      const T turn = weight_of(i, j) * (root_ulp<R>() * sqrt(R(2) / count));
      TLE_UNROLL for (int k : team.share(0, v.rows)) {
        const T x = v(k, i), y = v(k, j);
        v(k, i) = select(alike, x - y * conj(turn), x), v(k, j) = select(alike, y + x * turn, y);
      }
    }
  }
  team.sync();
}

// For u diag(s) w^T, where u is the longer. Its vectors of zeros turn again, with any extra
// vectors, or else out of the span. `along` is scratch.
template <class Team, class T, class R>
TLE_FN void stir_singular(Team team, Vector<R> s, Matrix<T> u, Matrix<T> w, Vector<T> along) {
  stir_alike(team, s, u);
  stir_alike(team, s, w, true);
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

// Vectors that need be neither orthogonal nor of unit length, of a matrix of type T. A real one's
// stay real. `lengths` is scratch.
template <class T, class Team, class R>
TLE_FN void stir_general(Team team, Vector<Complex<R>> values, Matrix<Complex<R>> v,
                         Vector<R> lengths) {
  using C = Complex<R>;
  const auto alike = [&](int i, int j) {
    const C x = values[i], y = values[j];
    const auto is_close = peak(x - y) <= min(peak(x), peak(y)) * R(kAlikeUlps * Limits<R>::ulp);
    if constexpr (is_complex<T>) {
      return is_close;
    } else {
      return is_close && ((x.im == R(0) && y.im == R(0)) || min(x.im, y.im) > R(0));
    }
  };
  Mask<R> wanted = R(0) > R(0);
  TLE_UNROLL for (int j = 1; j < values.size; ++j) {
    TLE_UNROLL for (int i = 0; i < j; ++i) wanted = wanted || alike(i, j);
  }
  if (!anywhere(team, wanted)) return;
  TLE_UNROLL for (int j : team.share(0, v.cols)) {
    R length = 0;
    TLE_UNROLL for (int k = 0; k < v.rows; ++k) length = max(length, peak(v(k, j)));
    lengths[j] = length;
  }
  team.sync();
  TLE_UNROLL for (int j = 1; j < values.size; ++j) {
    TLE_UNROLL for (int i = 0; i < j; ++i) {
      const Mask<R> stirs = alike(i, j);
      if (!any(stirs)) continue;
      const int pair = j * (j - 1) / 2 + i;
      const T to_j = stirring_weight<T>(pair, kSalt) * root_ulp<R>();
      const T to_i = stirring_weight<T>(pair + 1, kOtherSalt) * (R(2.5) * root_ulp<R>());
      TLE_UNROLL for (int k : team.share(0, v.rows)) {
        const C x = v(k, i), y = v(k, j);
        v(k, i) = select(stirs, x + y / lengths[j] * to_i * lengths[i], x);
        v(k, j) = select(stirs, y + x / lengths[i] * to_j * lengths[j], y);
      }
    }
  }
  team.sync();
}

}  // namespace tle
