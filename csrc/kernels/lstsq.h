// The X of least norm that minimizes |A X - B|, and A's rank at the given relative cut-off.
//
// A wide A is factored by rows. `by_rows` does that to a square one, so that the systems of A and
// of its adjoint can share their roundings, and with them their rank.
#pragma once

#include "algorithms/least_squares.h"
#include "core/kernel.h"

namespace tle {

template <class T>
struct Lstsq {
  using R = Real<T>;
  static constexpr Signature signature{"(m,n), (m,k), real() -> (n,k), int(), info", "by_rows",
                                       Split::kColumns};
  static constexpr int kByRows = signature.flag("by_rows");
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kQr;
  Workspace<R>& memory;
  Problem p;
  LeastSquares<T> system{memory, p.longer(), p.shorter()};
  Matrix<T> b{memory, p.longer(), p.k};
  Vector<R> rcond{memory, 1}, rank{memory, 1}, units{memory, p.k};

  constexpr Lstsq(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const {
    return {p.m < p.n ? system.a.transposed() : system.a, corner(b, p.m, p.k), rcond,
            corner(b, p.n, p.k), rank};
  }

  template <class Team>
  TLE_FN R run(Team team) const {
    const bool flipped = p.m == p.n && p.has(kByRows);
    const Mask<R> finite = prepare_system(team, system.a, corner(b, p.m, p.k), units, flipped);
    const auto found = system.factor(team, rcond[0]);
    if (p.m < p.n || flipped) {
      system.solve_transposed(team, found, b);
    } else {
      system.solve(team, found, b);
    }
    assign(team, corner(b, p.n, p.k), [&](int i, int j) { return b(i, j) * units[j]; });
    assign(team, rank.as_column(), [&](int, int) { return found.count; });
    return info_of(finite, select(found.open, R(1), R(0)));
  }
};

}  // namespace tle
