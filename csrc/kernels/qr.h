// A = Q R by Householder reflectors.
#pragma once

#include "algorithms/householder.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Qr {
  using R = Real<T>;
  static constexpr Signature signature{
      "(m,n) -> (m, m if complete else min(m,n)) ?q, (m if complete else min(m,n), n)",
      "q complete"};
  static constexpr Family family = Family::kDirect;
  static constexpr BreakEven break_even = BreakEvens::kQr;
  static constexpr int kQ = signature.flag("q"), kComplete = signature.flag("complete");
  Workspace<R>& memory;
  Problem p;
  int inner = p.has(kComplete) ? p.m : p.shorter();
  Matrix<T> a{memory, p.m, p.n}, q{memory, p.m, inner};
  Vector<T> tau{memory, p.shorter()};

  constexpr Qr(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, q, a.transposed().first_cols(inner).transposed()}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    qr_factor(team, a, tau);
    if (p.has(kQ)) form_q(team, a, tau, 0, q);
    assign(team, a, [&](int i, int j) { return i > j ? zero<T>() : a(i, j); });
    return info_of(finite, R(0));
  }
};

}  // namespace tle
