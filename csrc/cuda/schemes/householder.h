// algorithms/householder.h for a team that has a member for each column. The arithmetic is the
// same.
#pragma once

#include "algorithms/householder.h"
#include "cuda/lockstep.h"

namespace tle {

// Visits the entries of a Line after the first, in groups of four, until `length` is covered.
template <int N, class Visit>
TLE_FN void for_tail(int length, Visit visit) {
  TLE_UNROLL for (int i = 1; i < N; ++i) {
    if (i % 4 == 1 && i >= length) break;
    visit(i);
  }
}

// Each step shifts the columns up by one entry, so the head is always the first. Every member makes
// the reflector of its own column, and one of those is used.
template <class Warp, int N, class T>
TLE_FN void qr_factor(Lockstep<Warp, N> team, Matrix<T> a, Vector<T> tau) {
  using R = Real<T>;
  const int own = team.rank;
  auto column = Line<T, N>::row_of(a.transposed(), own);
  TLE_ROLLED for (int k = 0; k < tau.size; ++k) {
    const int length = a.rows - k;
    R tail_peak = 0;
    for_tail<N>(length, [&](int i) { tail_peak = max(tail_peak, peak(column[i])); });
    const Reflector<T> h(column[0], tail_peak, [&](R scale) {
      R sum = 0;
      for_tail<N>(length, [&](int i) { sum = sum + abs2(column[i] * scale); });
      return sum;
    });

    Line<T, N> v;
    T w = column[0];
    const int stored = own == k ? length : 0;
    for_tail<N>(length, [&](int i) {
      v[i] = team.from(k, h.component(column[i]));
      w = plus_product(w, conj(v[i]), column[i]);
      if (i < stored) a(k + i, k) = v[i];
    });
    w = conj(team.from(k, h.tau)) * w;
    if (own == k) tau[k] = h.tau;
    if (k <= own && own < a.cols) a(k, own) = own == k ? T(h.beta) : column[0] - w;
    for_tail<N>(length, [&](int i) {
      column[i - 1] = minus_product(column[i], v[i], w);
      column[i] = zero<T>();
    });
  }
  team.sync();
}

// Here the columns shift down, and each step brings in a row of the identity.
template <class Warp, int N, class T>
TLE_FN void form_q(Lockstep<Warp, N> team, Matrix<T> stored, Vector<T> tau, int shift,
                   Matrix<T> q) {
  team.warp.expect(shift == 0 && tau.size > 0);
  const int own = team.rank;
  auto column = Line<T, N>::unit(own - tau.size + 1);
  TLE_ROLLED for (int k = tau.size - 1;; --k) {
    const int length = q.rows - k;
    Line<T, N> v;
    T w = column[0];
    for_tail<N>(length, [&](int i) {
      v[i] = i < length ? stored(k + i, k) : zero<T>();
      w = plus_product(w, conj(v[i]), column[i]);
    });
    w = tau[k] * w;
    column[0] = column[0] - w;
    for_tail<N>(length, [&](int i) { column[i] = minus_product(column[i], v[i], w); });
    if (k == 0) break;
    TLE_UNROLL for (int i = N - 1; i > 0; --i) column[i] = column[i - 1];
    column[0] = own == k - 1 ? one<T>() : zero<T>();
  }
  column.store_as_row(q.transposed(), own);
  team.sync();
}

}  // namespace tle
