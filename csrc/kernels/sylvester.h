// The equation of schur_sylvester.h with its changes of basis, in one pass: X, given C, A and B,
// and the forms (T, V, W) of the last two.
//
// Balancing keeps the eigenvalues, but undoing it can magnify the errors of X. So X is refined
// until each entry of the residual is rounding beside the terms of its row and column (Skeel,
// "Iterative refinement implies numerical stability for Gaussian elimination", 1980). If that
// stalls with a large step still to take, the equation is refused.
#pragma once

#include "algorithms/long_sum.h"
#include "algorithms/product.h"
#include "kernels/schur_sylvester.h"

namespace tle {

template <class T>
struct Sylvester {
  using R = Real<T>;
  using C = Complex<R>;
  static constexpr Signature signature{
      "(m,n), (m,m), (n,n), complex(m,m), complex(m,m), complex(m,m), complex(n,n), complex(n,n),"
      " complex(n,n) -> (m,n), info",
      SchurSylvester<C>::signature.options};
  static constexpr Family family = Family::kCompound;
  static constexpr int kMostRefinements = 8, kResidualUlps = 64;
  static constexpr int kDiscrete = SchurSylvester<C>::kDiscrete;
  Workspace<R>& memory;
  Problem p;
  SchurSylvester<C> triangular{memory, p};
  Matrix<T> c{memory, p.m, p.n}, a{memory, p.m, p.m}, b{memory, p.n, p.n};
  Matrix<T> x{memory, p.m, p.n}, step{memory, p.m, p.n};
  Matrix<C> va{memory, p.m, p.m}, wa{memory, p.m, p.m}, vb{memory, p.n, p.n}, wb{memory, p.n, p.n};
  Matrix<C> half{memory, p.m, p.n};
  Vector<R> shares{memory, p.n};

  constexpr Sylvester(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {c, a, b, triangular.a, va, wa, triangular.b, vb, wb, x};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = triangular.prepare(team);
    assign(team, step, [&](int i, int j) { return c(i, j); });
    Mask<R> open = info == R(0);
    R last = Limits<R>::max, doubt = 0;
    for (int done = 0;; ++done) {
      solve_for_step(team, open);
      if (done == 0) {
        assign(team, x, [&](int i, int j) { return step(i, j); });
      } else {
        const R size = largest_entry(team, step);
        doubt = select(open, size, doubt);
        open = open && size < last;
        last = size * R(0.5);
        assign(team, x, [&](int i, int j) { return select(open, x(i, j) + step(i, j), x(i, j)); });
      }
      if (done == kMostRefinements) break;
      const Mask<R> inexact = has_residual(team);
      doubt = select(open && !inexact, R(0), doubt);
      open = open && inexact;
      if (!any(open)) break;
      find_residual(team, c, a, b, x, p.has(kDiscrete), spare<T>(half, 0),
                    spare<T>(triangular.y, 0), step);
    }
    if (!any(doubt > R(0))) return info;
    // A step that stalls is only a small part of the error, so the limit is strict. A step
    // near underflow shows nothing.
    const R underflow = Limits<R>::min / Limits<R>::ulp;
    const Mask<R> lost = doubt > max(largest_entry(team, x) * R(0x1p-10), underflow);
    return first_code(info, select(lost, R(kInfoOutsideDomain), R(0)));
  }

  template <class Team>
  TLE_FN void solve_for_step(Team team, Mask<R> wanted) const {
    multiply(team, step, vb, half);
    multiply(team, Adjoint<C>(wa), half, triangular.y);
    triangular.solve(team, wanted);
    multiply(team, va, triangular.y, half);
    if constexpr (is_complex<T>) {
      multiply(team, half, Adjoint<C>(wb), step);
    } else {
      multiply(team, parts_of(half), parts_of(wb).transposed(), step);  // the real part alone
    }
  }

  struct Sizes {
    Matrix<T> of;
    int cols = of.cols;
    TLE_OP R operator()(int i, int j) const { return abs1(of(i, j)); }
  };

  // The lanes in which some entry of the residual is more than rounding.
  template <class Team>
  TLE_FN Mask<R> has_residual(Team team) const {
    const Matrix<T> left = spare<T>(half, 0);
    const Matrix<R> left_terms = spare<R>(triangular.y, 0), terms = spare<R>(triangular.y, 1);
    const bool discrete = p.has(kDiscrete);
    multiply(team, a, x, left);
    multiply(team, Sizes{a}, Sizes{x}, left_terms);
    multiply(team, discrete ? left : x, b, step);
    if (discrete) {
      multiply(team, left_terms, Sizes{b}, terms);
    } else {
      multiply(team, Sizes{x}, Sizes{b}, terms);
    }
    assign(team, terms, [&](int i, int j) {
      return terms(i, j) + (discrete ? abs1(x(i, j)) : left_terms(i, j));
    });
    // An entry that happens to be small may have the rounding of its row and column.
    const R largest = nonzero(largest_entry(team, terms));
    assign(team, shares.as_column(),
           [&](int j, int) { return largest_of(terms.col(j)) / largest; });
    R found = 0;
    TLE_UNROLL for (int i : team.share(0, p.m)) {
      const R rounding = largest_of(terms.row(i)) * R(kResidualUlps * Limits<R>::ulp);
      TLE_UNROLL for (int j = 0; j < p.n; ++j) {
        const T rest = c(i, j) - (discrete ? x(i, j) - step(i, j) : left(i, j) + step(i, j));
        found = select(abs1(rest) > rounding * shares[j], R(1), found);
      }
    }
    found = team.largest(found);
    team.sync();
    return found > R(0);
  }

  // In extra precision: its rounding would cost an ill-conditioned equation the digits that it has.
  template <class Team>
  static TLE_RARE void find_residual(Team team, Matrix<T> c, Matrix<T> a, Matrix<T> b, Matrix<T> x,
                                     bool discrete, Matrix<T> head, Matrix<T> tail,
                                     Matrix<T> residual) {
    assign(team, head, [&](int i, int j) {
      LongSum<T> sum;
      for (int k = 0; k < a.cols; ++k) sum.add(a(i, k), x(k, j));
      tail(i, j) = sum.tail;
      return sum.head;
    });
    assign(team, residual, [&](int i, int j) {
      LongSum<T> sum{discrete ? -x(i, j) : head(i, j), discrete ? zero<T>() : tail(i, j)};
      for (int k = 0; k < b.rows; ++k) {
        sum.add(discrete ? head(i, k) : x(i, k), b(k, j));
        if (discrete) sum.tail = plus_product(sum.tail, tail(i, k), b(k, j));
      }
      return discrete ? (c(i, j) + sum.head) + sum.tail : (c(i, j) - sum.head) - sum.tail;
    });
  }

  // A matrix of the same shape in the memory of a complex one, or in one of its two parts.
  template <class U>
  static TLE_OP Matrix<U> spare(Matrix<C> y, int part) {
    return {y.base, y.offset + part, y.rows, y.cols, y.row_stride, y.col_stride};
  }

  // The real matrix whose columns are the real and imaginary parts of y's, in turn.
  static TLE_OP Matrix<R> parts_of(Matrix<C> y) {
    return {y.base, y.offset, y.rows, 2 * y.cols, y.row_stride, 1};
  }
};

}  // namespace tle
