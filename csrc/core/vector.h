// The vector layer: the steps from which the algorithms are built. Each shares its work among a
// team's members and blocks it for a solo one, so that the algorithms need not.
//
// Those that take no team only read, and run in every member.
#pragma once

#include "core/scaling.h"
#include "core/team.h"

namespace tle {

// x^H y.
template <class T>
TLE_FN T dot(Vector<T> x, Vector<T> y) {
  T sum = zero<T>();
  TLE_UNROLL for (int i = 0; i < x.size; ++i) sum = plus_product(sum, conj(x[i]), y[i]);
  return sum;
}

// The position of the first largest |Re| + |Im|, from position `first` on.
template <class T>
TLE_FN Real<T> argmax(Vector<T> x, int first) {
  using R = Real<T>;
  R largest = abs1(x[first]), position = first;
  TLE_UNROLL for (int i = first + 1; i < x.size; ++i) {
    const R candidate = abs1(x[i]);
    position = select(candidate > largest, R(i), position);
    largest = max(candidate, largest);
  }
  return position;
}

// y <- y + alpha x.
template <class Team, class A, class T>
TLE_FN void axpy(Team team, A alpha, Vector<T> x, Vector<T> y) {
  TLE_UNROLL for (int i : team.share(0, y.size)) y[i] = plus_product(y[i], alpha, x[i]);
  team.sync();
}

// y <- y - a conj(x). x may overlap a, but not y.
template <class Team, class T>
TLE_FN void subtract_product(Team team, Matrix<T> a, Vector<T> x, Vector<T> y) {
  share_in_blocks<T>(team, a.rows, [&](int i, auto height) {
    T sum[height];
    TLE_UNROLL for (int r = 0; r < height; ++r) sum[r] = y[i + r];
    TLE_UNROLL for (int k = 0; k < a.cols; ++k) {
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        sum[r] = minus_product(sum[r], a(i + r, k), conj(x[k]));
      }
    }
    TLE_UNROLL for (int r = 0; r < height; ++r) y[i + r] = sum[r];
  });
  team.sync();
}

// x <- x / divisor, then a <- a - x y^T, with each product rounded before it is subtracted.
template <class Team, class T>
TLE_FN void rank_one_update(Team team, Vector<T> x, Divisor<T> divisor, Vector<T> y, Matrix<T> a) {
  share_in_blocks<T>(team, a.rows, [&](int i, auto height) {
    T factor[height];
    TLE_UNROLL for (int r = 0; r < height; ++r) x[i + r] = factor[r] = x[i + r] / divisor;
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) {
      const T above = y[j];
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        a(i + r, j) = a(i + r, j) - rounded_product(factor[r], above);
      }
    }
  });
  team.sync();
}

// a <- (I - tau v v^H) a, or with conj(v) in place of v. v[0] is taken as 1.
template <bool kConjugate = false, class Team, class T>
TLE_FN void reflect(Team team, Vector<T> v, T tau, Matrix<T> a) {
  const auto component = [&](int i) { return kConjugate ? conj(v[i]) : v[i]; };
  share_in_blocks<T>(team, a.cols, [&](int j, auto width) {
    T w[width];
    TLE_UNROLL for (int c = 0; c < width; ++c) w[c] = a(0, j + c);
    TLE_UNROLL for (int i = 1; i < v.size; ++i) {
      const T x = conj(component(i));
      TLE_UNROLL for (int c = 0; c < width; ++c) w[c] = plus_product(w[c], x, a(i, j + c));
    }
    TLE_UNROLL for (int c = 0; c < width; ++c) {
      w[c] = tau * w[c];
      a(0, j + c) = a(0, j + c) - w[c];
    }
    TLE_UNROLL for (int i = 1; i < v.size; ++i) {
      const T x = component(i);
      TLE_UNROLL for (int c = 0; c < width; ++c) a(i, j + c) = minus_product(a(i, j + c), x, w[c]);
    }
  });
  team.sync();
}

}  // namespace tle
