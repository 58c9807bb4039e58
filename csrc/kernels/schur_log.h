// The principal logarithm of a Schur factor or, with `derivative`, its Frechet derivative in the
// direction of the second input. A negative eigenvalue has the imaginary part pi, unless the
// matrix is `real`.
#pragma once

#include "algorithms/schur_factor.h"
#include "algorithms/substitution.h"
#include "algorithms/triangular_log.h"

namespace tle {

template <class T>
struct SchurLog {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n), (n,n) -> (n,n), info", "derivative real"};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kDerivative = signature.flag("derivative"), kReal = signature.flag("real");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> t{memory, p.n, p.n}, e{memory, p.n, p.n}, x{memory, p.n, p.n};
  TriangularLog<T> log{memory, p.n};

  constexpr SchurLog(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {t, e, x}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    Mask<R> outside = first_zero_pivot(t) > R(0);
    if (p.has(kReal)) outside = outside || meets_branch_cut(t);
    const R info = first_code(schur_info(team, t), select(outside, R(kInfoOutsideDomain), R(0)));
    const Mask<R> open = log.solve(team, t, e, x, p.has(kDerivative), info == R(0));
    return first_code(info, select(open, R(1), R(0)));
  }
};

}  // namespace tle
