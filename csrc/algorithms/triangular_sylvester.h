// Sylvester's and Stein's equations with upper triangular coefficients (Bartels and Stewart,
// "Solution of the matrix equation AX + XB = C", 1972; Kitagawa, "An algorithm for solving the
// matrix equation X = F X F^T + S", 1977).
#pragma once

#include "core/scaling.h"
#include "core/team.h"

namespace tle {

// A Y + Y B = C or, if `discrete`, Y - A Y B = C.
template <class T>
struct TriangularSylvester {
  using R = Real<T>;
  Workspace<R>& memory;
  int m;
  Vector<T> known{memory, m}, rest{memory, m};

  constexpr TriangularSylvester(Workspace<R>& memory, int m) : memory(memory), m(m) {}

  // Overwrites C, in y, with Y in the lanes that are wanted. Each column is a back-substitution.
  template <class Team>
  TLE_FN void solve(Team team, Matrix<T> a, Matrix<T> b, Matrix<T> y, bool discrete,
                    Mask<R> wanted) const {
    TLE_UNROLL for (int j = 0; j < y.cols; ++j) {
      TLE_UNROLL for (int i : team.share(0, m)) {
        T sum = zero<T>();
        TLE_UNROLL for (int k = 0; k < j; ++k) sum = plus_product(sum, y(i, k), b(k, j));
        known[i] = sum;
        rest[i] = discrete ? plus_product(y(i, j), a(i, i), sum) : y(i, j) - sum;
      }
      team.sync();
      TLE_UNROLL for (int i = m - 1; i >= 0; --i) {
        const T entry = rest[i] / Divisor<T>(pivot(a(i, i), b(j, j), discrete));
        const T factor = discrete ? -plus_product(known[i], entry, b(j, j)) : entry;
        if (team.leader()) y(i, j) = select(wanted, entry, y(i, j));
        TLE_UNROLL for (int k : team.share(0, i)) rest[k] = minus_product(rest[k], a(k, i), factor);
        team.sync();
      }
    }
  }

  // The lanes in which some pivot is no larger than the bound for its two eigenvalues.
  template <class Team, class Bound>
  TLE_FN Mask<R> has_pivot_within(Team team, Matrix<T> a, Matrix<T> b, bool discrete,
                                  Bound bound) const {
    R found = 0;
    TLE_UNROLL for (int i : team.share(0, m)) {
      TLE_UNROLL for (int j = 0; j < b.rows; ++j) {
        const auto lost = peak(pivot(a(i, i), b(j, j), discrete)) <= bound(a(i, i), b(j, j));
        found = select(lost, R(1), found);
      }
    }
    found = team.largest(found);
    team.sync();
    return found > R(0);
  }

  static TLE_OP T pivot(T a, T b, bool discrete) {
    return discrete ? minus_product(one<T>(), a, b) : a + b;
  }
};

}  // namespace tle
