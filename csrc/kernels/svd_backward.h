// The vjp of torch_linalg_ext/_ops/svd.py in one pass, for square matrices. `info` reports a failed
// phase check.
#pragma once

#include "algorithms/phase.h"
#include "algorithms/product.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct SvdBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(n,n), real(n), (n,n), (n,n), real(n), (n,n) -> (n,n), info", "check_phase"};
  static constexpr Family family = Family::kSpectral;
  static constexpr int kCheckPhase = signature.flag("check_phase");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> u{memory, p.n, p.n}, vh{memory, p.n, p.n}, work{memory, p.n, p.n};
  Matrix<T> gu{memory, p.n, p.n}, gvh{memory, p.n, p.n};
  Vector<R> s{memory, p.n}, gs{memory, p.n};

  constexpr SvdBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {u, s, vh, gu, gs, gvh, gu}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    // A row of Vh is the conjugate of a right vector, so it turns against its left vector.
    const auto depends = keep_pivots_real(
        team, vh.transposed(), gvh.transposed(), squared_norm(gu),
        [&](int j) { return imag(dot(vh.row(j), gvh.row(j))) - imag(dot(u.col(j), gu.col(j))); });
    const R tolerance = tie_tolerance(s);
    const Matrix<T> of_left = work, of_right = gu, gp = gvh;
    multiply(team, Adjoint<T>(u), gu, of_left);
    multiply(team, vh, Adjoint<T>(gvh), of_right);
    assign(team, gp, [&](int i, int j) {
      const T left = (of_left(i, j) - conj(of_left(j, i))) * R(0.5);
      const T right = (of_right(i, j) - conj(of_right(j, i))) * R(0.5);
      const T apart = divide_unless_tied(left - right, s[i] + s[j], tolerance);
      return apart + (i == j ? T(gs[i]) : divide_unless_tied(left + right, s[j] - s[i], tolerance));
    });
    multiply(team, u, gp, work);
    multiply(team, work, vh, gu);
    return select(depends, R(p.has(kCheckPhase)), R(0));
  }
};

}  // namespace tle
