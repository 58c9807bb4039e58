// The vjp of the reduced factorization of torch_linalg_ext/_ops/qr.py in one pass.
#pragma once

#include "algorithms/product.h"
#include "algorithms/triangular.h"
#include "algorithms/unused.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct QrBackward {
  using R = Real<T>;
  static constexpr Signature signature{
      "(m,min(m,n)), (min(m,n),n), (m,min(m,n)), (min(m,n),n) -> (m,n)"};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  int inner = p.shorter();
  Matrix<T> q{memory, p.m, inner}, r{memory, inner, p.n}, gq{memory, p.m, inner},
      gr{memory, inner, p.n};
  Matrix<T> of_r{memory, inner, inner}, of_q{memory, inner, inner}, ga{memory, p.m, p.n};

  constexpr QrBackward(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {q, r, gq, gr, ga}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const auto no_gq = is_unused(team, gq), no_gr = is_unused(team, gr);
    const bool wide = p.m < p.n;
    assign(team, gr, [&](int i, int j) { return i > j ? zero<T>() : gr(i, j); });
    multiply(team, gr, Adjoint<T>(r), of_r);
    multiply(team, Adjoint<T>(q), gq, of_q);
    assign(team, of_q, [&](int i, int j) { return of_r(i, j) - of_q(i, j); });
    const Matrix<T> leading = ga.first_cols(inner);
    // A wide matrix gets Q gR at the end, which leaves only the turning of Q to be found here.
    assign(team, of_r, [&](int i, int j) {
      const T mirrored = i == j ? T(real(of_q(i, i))) : i < j ? of_q(i, j) : conj(of_q(j, i));
      return wide ? mirrored - of_q(i, j) : mirrored;
    });
    multiply(team, q, of_r, leading);
    assign(team, gq, [&](int i, int j) { return wide ? leading(i, j) : gq(i, j) + leading(i, j); });
    conjugate(team, r);
    solve_upper(team, r.first_cols(inner), gq.transposed(), Diagonal::kStored);
    if (wide) multiply(team, q, gr, ga);
    assign(team, leading, [&](int i, int j) { return wide ? leading(i, j) + gq(i, j) : gq(i, j); });
    clear_where(team, no_gq && no_gr, ga);
    return select(no_gq && no_gr, R(0), first_zero_pivot(r));
  }
};

}  // namespace tle
