// L with A = L L^H, from A's lower triangle (Golub and Van Loan, Matrix Computations, 4.2.5).
#pragma once

#include "algorithms/prepare.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Cholesky {
  using R = Real<T>;
  static constexpr Family family = Family::kDirect;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.n, p.n};

  constexpr Cholesky(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr void declare(Layout& layout) const {
    layout.input(a);
    layout.output(a);
    layout.returns_info = true;
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    TLE_UNROLL for (int i : team.share(0, p.n)) {
      a(i, i) = T(real(a(i, i)));
      TLE_UNROLL for (int j = i + 1; j < p.n; ++j) a(i, j) = zero<T>();
    }
    team.sync();
    const auto finite = is_finite(largest_entry(team, a, Part::kLower));

    R code = 0;
    TLE_UNROLL for (int j = 0; j < p.n; ++j) {
      share_in_blocks<T>(team, p.n - j, [&](int first, auto height) {
        const int i = j + first;
        T sum[height];
        TLE_UNROLL for (int r = 0; r < height; ++r) sum[r] = a(i + r, j);
        TLE_UNROLL for (int k = 0; k < j; ++k) {
          TLE_UNROLL for (int r = 0; r < height; ++r) {
            sum[r] = minus_product(sum[r], a(i + r, k), conj(a(j, k)));
          }
        }
        TLE_UNROLL for (int r = 0; r < height; ++r) a(i + r, j) = sum[r];
      });
      team.sync();
      const R pivot = real(a(j, j)), root = sqrt(pivot);
      code = select(code == R(0) && !(pivot > R(0)), R(j + 1), code);
      team.sync();
      if (team.leader()) a(j, j) = T(root);
      TLE_UNROLL for (int i : team.share(j + 1, p.n)) a(i, j) = a(i, j) / root;
      team.sync();
    }
    return info_of(finite, code);
  }
};

}  // namespace tle
