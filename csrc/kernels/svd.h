// A = U diag(S) Vh.
#pragma once

#include "algorithms/parting.h"
#include "algorithms/prepare.h"
#include "algorithms/singular_values.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Svd {
  using R = Real<T>;
  static constexpr Signature signature{
      "(m,n) -> (m, m if full else min(m,n)) ?vectors, real(min(m,n)), "
      "(n if full else min(m,n), n) ?vectors, info",
      "vectors full no_sweeps parted"};
  static constexpr Family family = Family::kSpectral;
  static constexpr BreakEven break_even = BreakEvens::kSvd;
  static constexpr int kVectors = signature.flag("vectors"), kFull = signature.flag("full");
  static constexpr int kNoSweeps = signature.flag("no_sweeps"), kParted = signature.flag("parted");
  Workspace<R>& memory;
  Problem p;
  TallSvd<T> svd{memory, p.longer(), p.shorter(), p.has(kFull) ? p.longer() : p.shorter()};
  // A = left diag(S) right^T.
  Matrix<T> left = p.m < p.n ? svd.w : svd.u, right = p.m < p.n ? svd.u : svd.w;

  constexpr Svd(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {p.m < p.n ? svd.a.transposed() : svd.a, left, svd.s, right.transposed()};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const bool vectors = p.has(kVectors);
    const Normalized<R> input = normalize(team, svd.a, kModerate<R>);
    const Mask<R> open = svd.solve(team, vectors, p.has(kNoSweeps) ? Effort::kNone : Effort::kFull);
    assign(team, svd.s.as_column(), [&](int i, int) { return svd.s[i] * input.scale.up; });
    if (p.has(kParted)) {
      stir_singular(team, svd.s, svd.u, svd.w, svd.a.row(0));
      part_equal(team, svd.s, false);
    }
    if (vectors) {
      TLE_UNROLL for (int j : team.share(0, p.shorter())) {
        const T factor = conj(orient(right.col(j)));
        TLE_UNROLL for (int i = 0; i < p.m; ++i) left(i, j) = left(i, j) * factor;
      }
      TLE_UNROLL for (int j : team.share(p.shorter(), svd.u.cols)) orient(svd.u.col(j));
      team.sync();
    }
    return info_of(input.finite, select(open, R(1), R(0)));
  }
};

}  // namespace tle
