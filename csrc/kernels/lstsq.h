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
    const Matrix<T> a = system.a;
    const R largest = largest_entry(team, a);
    const Mask<R> finite = is_finite(largest);
    const SafeScale<R> scale(largest);
    assign(team, a,
           [&](int i, int j) { return select(finite, a(i, j) * scale.factor, zero<T>()); });
    TLE_UNROLL for (int j : team.share(0, p.k)) {
      const SafeScale<R> column(largest_entry(Solo(), corner(b, p.m, p.k).col(j).as_column()));
      TLE_UNROLL for (int i = 0; i < p.m; ++i) b(i, j) = b(i, j) * column.factor;
      units[j] = scale.factor * column.inverse;
    }
    const bool flipped = p.m == p.n && p.has(kByRows);
    TLE_UNROLL for (int i : team.share(0, flipped ? p.n : 0)) {
      TLE_UNROLL for (int j = 0; j < i; ++j) {
        const T held = a(i, j);
        a(i, j) = a(j, i);
        a(j, i) = held;
      }
    }
    team.sync();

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
