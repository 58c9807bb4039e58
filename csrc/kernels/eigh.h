// The eigenvalues, ascending, and eigenvectors of a Hermitian matrix, from its lower triangle.
#pragma once

#include "algorithms/hermitian_eigen.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Eigh {
  using R = Real<T>;
  static constexpr Signature signature{"(n,n) -> real(n), (n,n) ?vectors, info",
                                       "vectors no_sweeps parted"};
  static constexpr Family family = Family::kSpectral;
  static constexpr BreakEven break_even = BreakEvens::kEigh;
  static constexpr int kVectors = signature.flag("vectors");
  static constexpr int kNoSweeps = signature.flag("no_sweeps"), kParted = signature.flag("parted");
  Workspace<R>& memory;
  Problem p;
  HermitianEigen<T> eigen{memory, p.n};

  constexpr Eigh(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {eigen.a, eigen.values, eigen.v}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const Effort effort = p.has(kNoSweeps) ? Effort::kNone : Effort::kFull;
    return eigen.solve(team, p.has(kVectors), effort, p.has(kParted));
  }
};

}  // namespace tle
