// A = Q R by Householder reflectors. The outputs are R, then Q if it is wanted.
#pragma once

#include "algorithms/householder.h"
#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Qr {
  using R = Real<T>;
  static constexpr Family family = Family::kDirect;
  static constexpr int kOnlyR = 1, kComplete = 2;
  Workspace<R>& memory;
  Problem p;
  int inner = p.has(kComplete) ? p.m : p.shorter();
  Matrix<T> a{memory, p.m, p.n}, q{memory, p.m, inner};
  Vector<T> tau{memory, p.shorter()};

  constexpr Qr(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.output(a.transposed().first_cols(inner).transposed());
    if (!p.has(kOnlyR)) layout.output(q);
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto finite = is_finite(largest_entry(team, a));
    qr_factor(team, a, tau);
    if (!p.has(kOnlyR)) form_q(team, a, tau, 0, q);
    assign(team, a, [&](int i, int j) { return i > j ? zero<T>() : a(i, j); });
    return info_of(finite, R(0));
  }
};

}  // namespace tle
