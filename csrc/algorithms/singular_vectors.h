// Steps that the derivatives of the SVD and of the polar factors share, for a tall A = U S V^H.
#pragma once

#include "algorithms/lu.h"
#include "algorithms/product.h"
#include "algorithms/ties.h"

namespace tle {

// g <- (g - u c) S^-1: what remains of a cotangent where U's columns leave their span. A column
// becomes zero if dropped(j, its 1-norm after the subtraction, its 1-norm before) says so.
template <class Team, class T, class Dropped>
TLE_FN void leave_span(Team team, Matrix<T> u, Matrix<T> c, Vector<Real<T>> s, Matrix<T> g,
                       Dropped dropped) {
  using R = Real<T>;
  for (int j : team.share(0, g.cols)) {
    R before = 0, after = 0;
    for (int i = 0; i < g.rows; ++i) {
      T rest = g(i, j);
      before = before + abs1(rest);
      for (int k = 0; k < c.rows; ++k) rest = minus_product(rest, u(i, k), c(k, j));
      after = after + abs1(rest);
      g(i, j) = rest;
    }
    const Mask<R> drop = dropped(j, after, before);
    for (int i = 0; i < g.rows; ++i) g(i, j) = select(drop, zero<T>(), over_gap(g(i, j), s[j]));
  }
  team.sync();
}

// g <- g + u c.
template <class Team, class T>
TLE_FN void add_within_span(Team team, Matrix<T> u, Matrix<T> c, Matrix<T> g) {
  assign(team, g, [&](int i, int j) {
    T sum = g(i, j);
    for (int k = 0; k < c.rows; ++k) sum = plus_product(sum, u(i, k), c(k, j));
    return sum;
  });
}

// Negates the last singular value and its left vector where det(u vh) is -1. `work` is scratch.
template <class Team, class T>
TLE_FN void make_proper(Team team, Matrix<T> u, Vector<Real<T>> s, Matrix<T> vh, Matrix<T> work,
                        Vector<Real<T>> swaps) {
  using R = Real<T>;
  const int n = s.size;
  if (n == 0 || u.rows != n) return;
  multiply(team, u, vh, work);
  lu_factor(team, work, swaps);
  R sign = permutation_sign(swaps);
  TLE_UNROLL for (int k = 0; k < n; ++k) sign = flip_sign(sign, real(work(k, k)));
  TLE_UNROLL for (int i : team.share(0, n)) u(i, n - 1) = u(i, n - 1) * sign;
  if (team.leader()) s[n - 1] = s[n - 1] * sign;
  team.sync();
}

}  // namespace tle
