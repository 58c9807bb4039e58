// The matrix exponential, by scaling and squaring, and its Frechet derivative, by differentiating
// each step (Higham, Functions of Matrices, sections 10.3 and 10.6). The approximant is a Taylor
// polynomial, evaluated after Paterson and Stockmeyer (section 4.2).
#pragma once

#include "algorithms/prepare.h"
#include "algorithms/product.h"

namespace tle {

// A matrix, and with kTangent its derivative in one direction.
template <class T, bool kTangent>
struct Jet {
  Matrix<T> value, tangent;

  constexpr Jet(Workspace<Real<T>>& memory, int n)
      : value(memory, n, n), tangent(memory, kTangent ? n : 0, n) {}
};

constexpr double inverse_factorial(int k) { return k == 0 ? 1 : inverse_factorial(k - 1) / k; }

template <class T, bool kTangent>
struct Exponential {
  using R = Real<T>;
  using S = Scalar<R>;
  static constexpr bool kSingle = sizeof(S) == 4;
  static constexpr int kDegree = kSingle ? 9 : 15;
  // The norm up to which the polynomial's backward error is below ulp / 2 (Al-Mohy and Higham,
  // "Computing the action of the matrix exponential", 2011, table 3.1). Its derivative is one
  // degree less accurate, so there reach^degree / degree! is ulp / 2.
  static constexpr S kReach = kTangent ? (kSingle ? 0.65 : 0.55) : (kSingle ? 0.78 : 0.64);

  Workspace<R>& memory;
  int n;
  Jet<T, kTangent> a{memory, n}, a2{memory, n}, a3{memory, n}, x{memory, n};
  Matrix<T> work{memory, n, n};
  // The exponential is diag(ones) + x. Holding the identity apart keeps the digits of entries near
  // 1, so that squaring more often than one part of the matrix needs does that part no harm.
  Vector<R> ones{memory, n};

  constexpr Exponential(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // x <- exp(a). Returns the lanes where a is finite.
  template <class Team>
  TLE_FN Mask<R> solve(Team team) const {
    const R largest = largest_entry(team, a.value);
    const Mask<R> finite = is_finite(largest);
    // Only as much scaling at first as keeps the cube finite: more could flush small entries.
    const Scale<R> first(
        max(select(finite, largest, R(0)) * R(kSingle ? 0x1p-32 : 0x1p-320), R(1)));
    assign(team, a.value,
           [&](int i, int j) { return select(finite, a.value(i, j) * first.down, zero<T>()); });
    multiply(team, a.value, a.value, a2.value);
    multiply(team, a.value, a2.value, a3.value);
    const R squarings = first.exponent() + scale_into_reach(team);

    if constexpr (kTangent) {
      differentiate_product(team, a, a, a2.tangent, [](int, int) { return zero<T>(); });
      differentiate_product(team, a, a2, a3.tangent, [](int, int) { return zero<T>(); });
    }
    horner<kDegree - 3>(team);
    assign(team, ones.as_column(), [](int, int) { return R(1); });
    const int most = int(lane_max(squarings));
    for (int done = 0; done < most; ++done) square(team, R(done) < squarings);
    TLE_UNROLL for (int i : team.share(0, n)) x.value(i, i) = x.value(i, i) + T(ones[i]);
    team.sync();
    return finite;
  }

  // Halves a until the roots of its powers' norms are within reach, and returns how often. Those
  // roots bound the series, and can be far below the norm itself (Al-Mohy and Higham, "A new
  // scaling and squaring algorithm for the matrix exponential", 2009, theorem 4.2).
  template <class Team>
  TLE_FN R scale_into_reach(Team team) const {
    // Entry (i, j) starts with the power that is the length of the shortest path from i to j. These
    // squarings raise the degree enough to give far entries, as in a chain, their leading digits.
    const int fewest = n <= 4 ? 0 : n <= 8 ? 1 : n <= 12 ? 2 : 3;
    const R norm2 = row_norm(team, a2.value), norm3 = row_norm(team, a3.value);
    R count = fewest, down = 1.0 / (1 << fewest);
    while (true) {
      const auto beyond = norm2 * down * down > R(kReach * kReach) ||
                          norm3 * down * down * down > R(kReach * kReach * kReach);
      if (!any(beyond)) break;
      count = select(beyond, count + R(1), count);
      down = select(beyond, down * R(0.5), down);
    }
    assign(team, a.value, [&](int i, int j) { return a.value(i, j) * down; });
    assign(team, a2.value, [&](int i, int j) { return a2.value(i, j) * (down * down); });
    assign(team, a3.value, [&](int i, int j) { return a3.value(i, j) * (down * down * down); });
    return count;
  }

  template <class Team>
  static TLE_FN R row_norm(Team team, Matrix<T> y) {
    R largest = 0;
    TLE_UNROLL for (int i : team.share(0, y.rows)) {
      R sum = 0;
      TLE_UNROLL for (int j = 0; j < y.cols; ++j) sum = sum + abs1(y(i, j));
      largest = max(largest, sum);
    }
    return team.largest(largest);
  }

  // x <- the terms from degree K on, over a^K; then the lower terms, except the identity.
  template <int K, class Team>
  TLE_FN void horner(Team team) const {
    constexpr S c0 = K == 0 ? 0 : inverse_factorial(K), c1 = inverse_factorial(K + 1),
                c2 = inverse_factorial(K + 2), c3 = inverse_factorial(K + 3);
    const auto value = [&](int i, int j) {
      const T sum = a.value(i, j) * R(c1) + a2.value(i, j) * R(c2);
      return i == j ? sum + R(c0) : sum;
    };
    const auto tangent = [&](int i, int j) {
      return a.tangent(i, j) * R(c1) + a2.tangent(i, j) * R(c2);
    };
    if constexpr (K + 3 == kDegree) {
      if constexpr (kTangent) {
        assign(team, x.tangent,
               [&](int i, int j) { return a3.tangent(i, j) * R(c3) + tangent(i, j); });
      }
      assign(team, x.value, [&](int i, int j) { return a3.value(i, j) * R(c3) + value(i, j); });
    } else {
      if constexpr (kTangent) differentiate_product(team, a3, x, x.tangent, tangent);
      multiply(team, a3.value, x.value, work);
      assign(team, x.value, [&](int i, int j) { return work(i, j) + value(i, j); });
    }
    if constexpr (K > 0) horner<K - 3>(team);
  }

  // target <- the derivative of y z, plus rest(i, j). The target may be z's tangent.
  template <class Team, class Rest>
  TLE_FN void differentiate_product(Team team, Jet<T, kTangent> y, Jet<T, kTangent> z,
                                    Matrix<T> target, Rest rest) const {
    multiply(team, y.value, z.tangent, work);
    assign(team, target, [&](int i, int j) { return work(i, j) + rest(i, j); });
    multiply(team, y.tangent, z.value, work);
    assign(team, target, [&](int i, int j) { return target(i, j) + work(i, j); });
  }

  // One squaring. The tangent's direction is never scaled down with a, and the tangent is halved
  // here instead, so nothing but linear steps ever touches it.
  template <class Team>
  TLE_FN void square(Team team, Mask<R> wanted) const {
    // A diagonal entry that decays takes its 1 back, before the sum can cancel.
    TLE_UNROLL for (int i : team.share(0, n)) {
      const R taken = select(wanted && real(x.value(i, i)) < R(-0.5), ones[i], R(0));
      x.value(i, i) = x.value(i, i) + T(taken);
      ones[i] = ones[i] - taken;
    }
    team.sync();
    if constexpr (kTangent) {
      const Matrix<T> other = a2.value;  // free by now
      multiply(team, x.value, x.tangent, work);
      multiply(team, x.tangent, x.value, other);
      assign(team, x.tangent, [&](int i, int j) {
        const T rest = other(i, j) + x.tangent(i, j) * (ones[i] + ones[j]);
        // Their sum could overflow.
        return select(wanted, work(i, j) * R(0.5) + rest * R(0.5), x.tangent(i, j));
      });
    }
    multiply(team, x.value, x.value, work);
    assign(team, x.value, [&](int i, int j) {
      return select(wanted, work(i, j) + x.value(i, j) * (ones[i] + ones[j]), x.value(i, j));
    });
  }
};

}  // namespace tle
