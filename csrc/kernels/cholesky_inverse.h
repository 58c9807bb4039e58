// (L L^H)^-1, as W^H W with W = L^-1 (Higham, Accuracy and Stability of Numerical Algorithms,
// chapter 14).
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/substitution.h"
#include "core/kernel.h"
#include "core/vector.h"

namespace tle {

template <class T>
struct CholeskyInverse {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> (n,n), info"};
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> l{memory, p.n, p.n}, w{memory, p.n, p.n};

  constexpr CholeskyInverse(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {l, l}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = info_of(is_finite(largest_entry(team, l, Part::kLower)), first_zero_pivot(l));
    set_identity(team, w);
    // Solving for the rows of W keeps W L - I small, on which the product's residual depends.
    const Matrix<T> factor = l.transposed().reversed(), rows = w.transposed().reversed();
    share_in_blocks<T>(team, p.n, [&](int j, auto width) {
      solve_lower(Solo(), factor.from(j, j), rows.from(j, j).first_cols(width), Diagonal::kStored);
    });
    team.sync();
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      const Matrix<T> rest = w.from(i, 0);
      TLE_UNROLL for (int j = 0; j <= i; ++j) l(i, j) = dot(rest.col(i), rest.col(j));
    }
    team.sync();
    mirror_lower(team, l);
    return info;
  }
};

}  // namespace tle
