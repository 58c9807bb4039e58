// The order of a general matrix's eigenvalues.
#pragma once

#include "algorithms/order.h"
#include "algorithms/ties.h"

namespace tle {

// Replaces each key by the least one that a chain of ties leads to. Unlike being tied, having the
// same result is transitive, which a sort needs.
template <class R, class Tied>
TLE_FN void merge_ties(Vector<R> key, Tied tied) {
  for (int round = 0; round < key.size; ++round) {
    Mask<R> changed = R(0) > R(0);
    TLE_UNROLL for (int i = 1; i < key.size; ++i) {
      TLE_UNROLL for (int j = 0; j < i; ++j) {
        const auto merge = tied(i, j) && key[i] != key[j];
        const R least = min(key[i], key[j]);
        key[i] = select(merge, least, key[i]);
        key[j] = select(merge, least, key[j]);
        changed = changed || merge;
      }
    }
    if (!any(changed)) return;
  }
}

// Ascending real part; tied ones by |Im|; then the positive imaginary part first. The conjugate
// pairs of a real matrix arrive adjacent and in that order, and the stable sort keeps them so.
template <class T>
struct EigenvalueOrder {
  using R = Real<T>;
  Workspace<R>& memory;
  int n;
  Vector<R> real_key{memory, n}, imag_key{memory, n}, swaps{memory, n};

  constexpr EigenvalueOrder(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  template <class Team>
  TLE_FN void plan(Team team, Vector<Complex<R>> values) const {
    const R tolerance = tie_tolerance(values);
    if (team.leader()) {
      TLE_UNROLL for (int i = 0; i < n; ++i) {
        real_key[i] = values[i].re;
        imag_key[i] = abs(values[i].im);
      }
      merge_ties(real_key,
                 [&](int i, int j) { return abs(values[i].re - values[j].re) <= tolerance; });
      merge_ties(imag_key, [&](int i, int j) {
        return real_key[i] == real_key[j] &&
               abs(abs(values[i].im) - abs(values[j].im)) <= tolerance;
      });
    }
    team.sync();

    plan_sort(team, swaps, [&](int i, int j) {
      auto before = values[i].re < values[j].re;
      if constexpr (is_complex<T>) {
        const auto i_below = values[i].im < -tolerance, j_below = values[j].im < -tolerance;
        before = (j_below && !i_below) || (before && (j_below || !i_below));
      }
      before = imag_key[i] < imag_key[j] || (imag_key[i] == imag_key[j] && before);
      return real_key[i] < real_key[j] || (real_key[i] == real_key[j] && before);
    });
  }
};

}  // namespace tle
