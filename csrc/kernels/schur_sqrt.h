// The principal square root of a Schur factor, given with its V and W. A negative eigenvalue has a
// root on the positive imaginary axis, unless the matrix is `real`.
#pragma once

#include "algorithms/schur_factor.h"
#include "algorithms/triangular_root.h"

namespace tle {

template <class T>
struct SchurSqrt {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n), (n,n) -> (n,n), info", "real"};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kReal = signature.flag("real");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> t{memory, p.n, p.n}, v{memory, p.n, p.n}, w{memory, p.n, p.n};
  Matrix<R> overlaps{memory, p.n, p.n};
  Vector<R> reach{memory, p.n};
  Zeros<R> zeros{{memory, p.n}, {memory, p.n}};

  constexpr SchurSqrt(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {t, v, w, t}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = schur_info(team, t);
    Mask<R> doubtful = R(0) > R(0);
    TLE_UNROLL for (int i = 0; i < p.n; ++i) doubtful = doubtful || may_be_zero(i);
    assign(team, zeros.floors.as_column(), [&](int i, int) { return zeros.slack[i] = R(0); });
    if (any(doubtful)) SchurSqrt(*this).find_zeros(team);
    const Mask<R> negative = meets_branch_cut(t) && R(p.has(kReal)) > R(0);
    team.sync();
    const Mask<R> defective = triangular_root(team, t, !negative, zeros);
    assign(team, t, [&](int i, int j) { return i > j ? zero<T>() : t(i, j); });
    return first_code(info, select(negative || defective, R(kInfoOutsideDomain), R(0)));
  }

  // No noise reaches a quarter of the largest eigenvalue.
  TLE_FN Mask<R> may_be_zero(int i) const {
    R radius = 0;
    TLE_UNROLL for (int j = 0; j < p.n; ++j) radius = max(radius, peak(t(j, j)));
    return (real(t(i, i)) < R(0) || is_zero(t(i, i))) && peak(t(i, i)) <= radius * R(0.25);
  }

  // An eigenvalue left of the origin is taken as zero if that is within its noise. Only the values
  // whose Schur vectors share coordinates with its own can pass it their rounding, and no more
  // of it than they overlap.
  template <class Team>
  TLE_RARE void find_zeros(Team team) const {
    assign(team, overlaps, [&](int i, int j) {
      R overlap = 0;
      for (int k = 0; k < p.n; ++k) overlap = overlap + abs1(v(k, i)) * abs1(w(k, j));
      return overlap;
    });
    assign(team, reach.as_column(),
           [&](int i, int) { return largest_touching(i, [&](int j) { return coupling(i, j); }); });
    for (int i : team.share(0, p.n)) judge(i, may_be_zero(i));
    team.sync();
    for (int i : team.share(0, p.n)) t(i, i) = select(zeros.floors[i] > R(0), zero<T>(), t(i, i));
    team.sync();
  }

  // The noise is a share of each neighbour, or what a change of `error` in the entry opposite
  // t(i, j) does, which is error t(i, j) / t(j, j) if that is well below t(j, j). Entries far above
  // the eigenvalues, as in a product of two singular covariances, were left by cancellation, and
  // are less accurate by as much.
  TLE_FN void judge(int i, Mask<R> wanted) const {
    const R ulp = Limits<R>::ulp, rounding = R(8 * p.n) * ulp;
    const R largest = largest_touching(i, [&](int j) { return reach[j]; });
    const R radius = largest_touching(i, [&](int j) { return peak(t(j, j)); });
    const R error = rounding * largest,
            cancelled = R(4) * ulp * largest * (largest / nonzero(radius));
    R noise = largest_touching(i, [&](int j) {
      const R other = peak(t(j, j)), gain = coupling(i, j) / nonzero(other);
      const R far = min(cancelled * gain, min(other * R(1. / 16), largest * R(0x1p-14)));
      return max(min(error * gain, other * R(0.25)), far);
    });
    R line = 0;
    for (int j = 0; j < p.n; ++j) {
      line = max(line, coupling(i, j));
      noise = max(noise, min(rounding, R(64) * overlaps(i, j)) * peak(t(j, j)));
    }
    const auto is_noise = wanted && peak(t(i, i)) <= noise;
    zeros.floors[i] = select(is_noise, sqrt(max(peak(t(i, i)), ulp * radius)), R(0));
    zeros.slack[i] = select(is_noise, max(noise, rounding * max(largest, line)), R(0));
  }

  TLE_OP R coupling(int i, int j) const { return peak(i < j ? t(i, j) : t(j, i)); }

  template <class Size>
  TLE_FN R largest_touching(int i, Size size) const {
    R largest = 0;
    for (int j = 0; j < p.n; ++j)
      largest = select(overlaps(i, j) > R(Limits<R>::ulp / 64), max(largest, size(j)), largest);
    return largest;
  }
};

}  // namespace tle
