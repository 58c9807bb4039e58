// Y with A Y + Y B = C or, if `discrete`, Y - A Y B = C, for Schur factors A and B. Each is upper
// triangular, or the conjugate transpose of one.
#pragma once

#include "algorithms/schur_factor.h"
#include "algorithms/triangular_sylvester.h"

namespace tle {

template <class T>
struct SchurSylvester {
  using R = Real<T>;
  static constexpr Signature signature{"(m,m), (n,n), (m,n) -> (m,n), info",
                                       "discrete lower_a lower_b"};
  static constexpr Family family = Family::kCompound;
  static constexpr BreakEven break_even = BreakEvens::kEig;
  static constexpr int kDiscrete = signature.flag("discrete");
  static constexpr int kLowerA = signature.flag("lower_a"), kLowerB = signature.flag("lower_b");
  Workspace<R>& memory;
  Problem p;
  Matrix<T> a{memory, p.m, p.m}, b{memory, p.n, p.n}, y{memory, p.m, p.n};
  TriangularSylvester<T> sylvester{memory, p.m};

  constexpr SchurSylvester(Workspace<R>& memory, Problem p) : memory(memory), p(p) {}

  constexpr Layout layout() const { return {a, b, y, y}; }

  template <class Team>
  TLE_FN R run(Team team) const {
    const R info = prepare(team);
    solve(team, info == R(0));
    return info;
  }

  // Makes both factors upper triangular, and returns the equation's `info`.
  template <class Team>
  TLE_FN R prepare(Team team) const {
    if (p.has(kLowerA)) reverse_rows(team, a), reverse_rows(team, a.transposed());
    if (p.has(kLowerB)) reverse_rows(team, b), reverse_rows(team, b.transposed());
    const R info = max(schur_info(team, a), schur_info(team, b));
    const Mask<R> singular =
        sylvester.has_pivot_within(team, a, b, p.has(kDiscrete), [&](T x, T y) {
          return (p.has(kDiscrete) ? R(1) : max(peak(x), peak(y))) * R(2 * Limits<R>::ulp);
        });
    return first_code(info, select(singular, R(kInfoOutsideDomain), R(0)));
  }

  template <class Team>
  TLE_FN void solve(Team team, Mask<R> wanted) const {
    reverse_unknowns(team);
    sylvester.solve(team, a, b, y, p.has(kDiscrete), wanted);
    reverse_unknowns(team);
  }

  template <class Team>
  TLE_FN void reverse_unknowns(Team team) const {
    if (p.has(kLowerA)) reverse_rows(team, y);
    if (p.has(kLowerB)) reverse_rows(team, y.transposed());
  }

  // Moves the entries: a view whose strides depend on an option could not stay in registers.
  template <class Team>
  static TLE_FN void reverse_rows(Team team, Matrix<T> x) {
    TLE_UNROLL for (int j : team.share(0, x.cols)) {
      TLE_UNROLL for (int i = 0; i < x.rows / 2; ++i) {
        const T held = x(i, j);
        x(i, j) = x(x.rows - 1 - i, j);
        x(x.rows - 1 - i, j) = held;
      }
    }
    team.sync();
  }
};

}  // namespace tle
