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

// Makes NaN the cotangent of a value of exactly zero whose vector in u is unused: U f(S) Vh with
// f(0) = 0 looks like that. But if a positive value is used just so, the loss is taken for one of
// their sum. Returns 1 where it does so. `used` is scratch.
template <class Team, class T, class R>
TLE_RARE R spoil_hidden_zeros(Team team, Matrix<T> u, Matrix<T> gu, Vector<R> s, Vector<R> gs,
                              Vector<R> used) {
  const int k = s.size;
  assign(team, used.as_column(), [&](int j, int) { return size_of_terms(u.col(j), gu.col(j)); });
  // The one zero of a real square matrix divides nothing.
  const Mask<R> divides = u.rows > k || is_complex<T> ? R(0) == R(0)
                          : k > 1                     ? s[k - 2] == R(0)
                                                      : R(0) > R(0);
  R found = 0;
  if (team.leader()) {
    TLE_UNROLL for (int j = 0; j < k; ++j) {
      const auto unseen = divides && s[j] == R(0) && used[j] == R(0);
      Mask<R> is_summed = R(0) > R(0);
      TLE_UNROLL for (int i = 0; i < j; ++i) {
        is_summed = is_summed || (s[i] > R(0) && used[i] == R(0) && gs[i] == gs[j]);
      }
      const auto is_hidden = unseen && gs[j] != R(0) && !is_summed;
      gs[j] = select(is_hidden, R(Limits<R>::nan), gs[j]);
      found = select(is_hidden, R(1), found);
    }
  }
  team.sync();
  return team.largest(found);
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
