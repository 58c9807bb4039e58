// Q = U Vh and P = V S Vh from the thin SVD of a tall matrix. With `proper`, Q is the nearest
// rotation.
#pragma once

#include "algorithms/singular_vectors.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct PolarFactors {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), real(n), (n,n) -> (m,n), (n,n) ?stretch, info",
                                       "stretch proper"};
  static constexpr Family family = Family::kCompound;
  static constexpr int kStretch = signature.flag("stretch"), kProper = signature.flag("proper");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> u{memory, p.m, p.n}, vh{memory, p.n, p.n}, q{memory, p.m, p.n};
  Matrix<T> stretch = u.transposed().first_cols(p.n).transposed(), work{memory, p.n, p.n};
  Vector<R> s{memory, p.n}, swaps{memory, p.n};

  constexpr PolarFactors(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {u, s, vh, q, stretch}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto decomposed = is_finite(largest_entry(team, vh));
    if (p.has(kProper)) make_proper(team, u, s, vh, work, swaps);
    multiply(team, u, vh, q);
    if (p.has(kStretch)) {
      assign(team, work, [&](int i, int j) { return vh(i, j) * s[i]; });
      multiply(team, Adjoint<T>(vh), work, stretch);
      mirror_lower(team, stretch);
    }
    return info_of(decomposed, R(0));
  }
};

}  // namespace tle
