// The pseudoinverse: singular values at or below max(atol, rtol * the largest) count as zero.
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"
#include "algorithms/singular_values.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Pinv {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), real(), real() -> (n,m), info",
                                       "hermitian no_sweeps"};
  static constexpr Family family = Family::kSpectral;
  static constexpr BreakEven break_even = BreakEvens::kEigh;
  static constexpr int kHermitian = signature.flag("hermitian");
  static constexpr int kNoSweeps = signature.flag("no_sweeps");
  Workspace<R>& memory;
  Problem p;
  TallSvd<T> svd{memory, p.longer(), p.shorter(), p.shorter()};
  Vector<R> atol{memory, 1}, rtol{memory, 1};

  constexpr Pinv(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    const Matrix<T> a = p.m < p.n ? svd.a.transposed() : svd.a;
    return {a, atol, rtol, a.transposed()};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    if (p.has(kHermitian) && p.m == p.n) mirror_lower(team, svd.a);
    const Normalized<R> input = normalize(team, svd.a, kModerate<R>);
    const Mask<R> open = svd.solve(team, true, p.has(kNoSweeps) ? Effort::kNone : Effort::kFull);

    // With A = U S W^T, the transpose of the pseudoinverse is conj(U S^+ W^T). The scaling is
    // undone before the product if that shrinks it, and else after, so that nothing overflows
    // early.
    const R before = min(input.scale.down, R(1)), after = max(input.scale.down, R(1));
    TLE_UNROLL for (int j : team.share(0, svd.n)) {
      const R cutoff = max(max(atol[0] * input.scale.down, rtol[0] * svd.s[0]), R(0));
      const R inverse = select(svd.s[j] > cutoff, before / svd.s[j], R(0));
      TLE_UNROLL for (int i = 0; i < svd.n; ++i) svd.w(i, j) = svd.w(i, j) * inverse;
    }
    team.sync();
    multiply(team, svd.u, svd.w.transposed(), svd.a);
    assign(team, svd.a, [&](int i, int j) { return conj(svd.a(i, j)) * after; });
    return info_of(input.finite, select(open, R(1), R(0)));
  }
};

}  // namespace tle
