// A B. The options are for the plan alone (bindings/product_plan.h): the caller wants whichever of
// us and torch is faster; B is shared and A contiguous; B is stored by columns. Derivative formulas
// set none of them, and so keep this kernel's guarantees.
#pragma once

#include "algorithms/blocked.h"
#include "algorithms/product.h"
#include "core/kernel.h"
#ifdef TLE_CPU_DRIVER
#include "cpu/rows.h"
#endif

namespace tle {

template <class T>
struct Matmul {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), (n,k) -> (m,k)", "if_faster folded by_columns",
                                       Split::kColumns};
  static constexpr Family family = Family::kDirect;
  static constexpr bool is_product = true;
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.n}, b{memory, p.n, p.k}, c{memory, p.m, p.k};

  constexpr Matmul(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, b, c}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    if constexpr (is_packed<T>) {
      if (rounds_each_term(p)) return multiply<true>(team, a, b, c), R(0);
    }
    multiply(team, a, b, c);
    return R(0);
  }
};

#ifdef TLE_CPU_DRIVER
template <class T>
struct Unpacked<Matmul, T> {
  static bool run(const Launch& launch, const Executor& executor) {
    if constexpr (is_complex<T>) return false;
    return rows::run<Real<T>>(launch, executor);
  }
};
#endif

}  // namespace tle
