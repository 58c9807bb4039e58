// The equation of schur_sylvester.h with its changes of basis, in one pass: X, given C and the
// forms (T, V, W) of A and of B.
#pragma once

#include "algorithms/product.h"
#include "kernels/schur_sylvester.h"

namespace tle {

template <class T>
struct Sylvester {
  using R = Real<T>;
  using C = Complex<R>;
  static constexpr Signature signature{
      "(m,n), complex(m,m), complex(m,m), complex(m,m), complex(n,n), complex(n,n), complex(n,n)"
      " -> (m,n), info",
      SchurSylvester<C>::signature.options};
  static constexpr Family family = Family::kCompound;
  Workspace<R>& memory;
  Problem p;
  SchurSylvester<C> triangular{memory, p};
  Matrix<T> x{memory, p.m, p.n};
  Matrix<C> va{memory, p.m, p.m}, wa{memory, p.m, p.m}, vb{memory, p.n, p.n}, wb{memory, p.n, p.n};
  Matrix<C> half{memory, p.m, p.n};

  constexpr Sylvester(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {x, triangular.a, va, wa, triangular.b, vb, wb, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    multiply(team, x, vb, half);
    multiply(team, Adjoint<C>(wa), half, triangular.y);
    const R info = triangular.run(team);
    multiply(team, va, triangular.y, half);
    if constexpr (is_complex<T>) {
      multiply(team, half, Adjoint<C>(wb), x);
    } else {
      multiply(team, parts_of(half), parts_of(wb).transposed(), x);  // the real part alone
    }
    return info;
  }

  // The real matrix whose columns are the real and imaginary parts of a's, in turn.
  static TLE_OP Matrix<R> parts_of(Matrix<C> a) {
    return {a.base, a.offset, a.rows, 2 * a.cols, a.row_stride, 1};
  }
};

}  // namespace tle
