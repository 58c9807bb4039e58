// The principal logarithm of an upper triangular matrix, and its Frechet derivative, by inverse
// scaling and squaring (Higham, Functions of Matrices, sections 11.5 and 11.8; Al-Mohy, Higham and
// Relton, "Computing the Frechet derivative of the matrix logarithm...", 2013).
//
// Square roots take T to I + S with a small S. Then log(I + S), the integral of (I + x S)^-1 S over
// [0, 1], comes from Gauss's rule, which is its Pade approximant in partial fractions.
#pragma once

#include "algorithms/triangular_root.h"
#include "algorithms/triangular_sylvester.h"

namespace tle {

template <class T>
struct TriangularLog {
  using R = Real<T>;
  // For |S| up to kRadius, the rule's error in the value and in its derivative is below an ulp.
  static constexpr double kRadius = 0.28;
  static constexpr int kNodes = sizeof(Scalar<R>) == 4 ? 4 : 8;

  Workspace<R>& memory;
  int n;
  // The diagonal of S. Subtracting 1 from the last root would lose a bit for each root taken.
  Vector<T> offsets{memory, n};
  TriangularSylvester<T> sylvester{memory, n};

  constexpr TriangularLog(Workspace<R>& memory, int n) : memory(memory), n(n) {}

  // x <- log t or, if `derivative`, its derivative in the direction e, in the lanes that are valid.
  // Destroys t and e. Returns the lanes whose roots left the range of the numbers.
  template <class Team>
  TLE_FN Mask<R> solve(Team team, Matrix<T> t, Matrix<T> e, Matrix<T> x, bool derivative,
                       Mask<R> valid) const {
    assign(team, offsets.as_column(), [&](int i, int) { return t(i, i) - R(1); });
    R power = 1, distance;
    for (int roots = 0;; ++roots) {
      distance = distance_from_identity(team, t);
      const auto far = valid && distance > R(kRadius);
      if (!any(far) || roots == Limits<R>::bias - 8) break;
      triangular_root(team, t, far);
      assign(team, offsets.as_column(), [&](int i, int) {
        return select(far, offsets[i] / Divisor<T>(t(i, i) + R(1)), offsets[i]);
      });
      const R doubling = select(far, R(2), R(1));
      power = power * doubling;
      if (!derivative) continue;
      sylvester.solve(team, t, t, e, false, far);
      assign(team, e, [&](int i, int j) { return e(i, j) * doubling; });
    }

    assign(team, x, [](int, int) { return zero<T>(); });
    for (int k = 0; k < kNodes; ++k) {
      const Node node = node_of(k);
      invert(team, t, node.position);
      if (derivative) {
        add_derivative(team, t.transposed(), e, node.weight, x);
      } else {
        add_value(team, t.transposed(), node.position, power * R(node.weight), x);
      }
    }
    return !(distance <= R(kRadius));
  }

 private:
  struct Node {
    Scalar<R> position, weight;
  };

  // Gauss and Legendre's rule on [0, 1].
  static TLE_OP Node node_of(int k) {
    if constexpr (kNodes == 4) {
      constexpr Node nodes[] = {{0.06943184420297371f, 0.17392742256872692f},
                                {0.33000947820757187f, 0.32607257743127305f},
                                {0.6699905217924281f, 0.32607257743127305f},
                                {0.9305681557970263f, 0.17392742256872692f}};
      return nodes[k];
    } else {
      constexpr Node nodes[] = {
          {0.019855071751231884, 0.05061426814518813}, {0.10166676129318664, 0.11119051722668724},
          {0.2372337950418355, 0.15685332293894363},   {0.4082826787521751, 0.181341891689181},
          {0.591717321247825, 0.181341891689181},      {0.7627662049581645, 0.15685332293894363},
          {0.8983332387068134, 0.11119051722668724},   {0.9801449282487681, 0.05061426814518813}};
      return nodes[k];
    }
  }

  // The 1-norm of S.
  template <class Team>
  TLE_FN R distance_from_identity(Team team, Matrix<T> t) const {
    R norm = 0;
    TLE_UNROLL for (int j : team.share(0, n)) {
      R sum = abs1(offsets[j]);
      TLE_UNROLL for (int i = 0; i < j; ++i) sum = sum + abs1(t(i, j));
      norm = max_or_nan(norm, sum);
    }
    norm = team.largest(norm);
    team.sync();
    return norm;
  }

  // Puts the transpose of (I + x S)^-1 on and below the diagonal of t, which holds S above it.
  template <class Team>
  TLE_FN void invert(Team team, Matrix<T> t, R x) const {
    TLE_UNROLL for (int i : team.share(0, n)) {
      const T pivot = offsets[i] * x + R(1);
      t(i, i) = conj(pivot) * (R(1) / abs2(pivot));
    }
    team.sync();
    TLE_UNROLL for (int j : team.share(1, n)) {
      TLE_UNROLL for (int i = j - 1; i >= 0; --i) {
        T sum = zero<T>();
        TLE_UNROLL for (int k = j; k > i; --k) sum = minus_product(sum, t(i, k), t(j, k));
        t(j, i) = sum * (t(i, i) * x);
      }
    }
    team.sync();
  }

  // x <- x + weight N S, N being that inverse. Off the diagonal, N S is -N / position.
  template <class Team>
  TLE_FN void add_value(Team team, Matrix<T> inverse, R position, R weight, Matrix<T> x) const {
    const R ratio = weight / position;
    TLE_UNROLL for (int j : team.share(0, n)) {
      TLE_UNROLL for (int i = 0; i < j; ++i) x(i, j) = minus_product(x(i, j), ratio, inverse(i, j));
      x(j, j) = plus_product(x(j, j), weight, inverse(j, j) * offsets[j]);
    }
    team.sync();
  }

  // x <- x + weight N e N, a column at a time.
  template <class Team>
  TLE_FN void add_derivative(Team team, Matrix<T> inverse, Matrix<T> e, R weight,
                             Matrix<T> x) const {
    const Vector<T> column = sylvester.rest;
    TLE_UNROLL for (int j = 0; j < n; ++j) {
      TLE_UNROLL for (int i : team.share(0, n)) {
        T sum = zero<T>();
        TLE_UNROLL for (int k = 0; k <= j; ++k) sum = plus_product(sum, e(i, k), inverse(k, j));
        column[i] = sum * weight;
      }
      team.sync();
      TLE_UNROLL for (int i : team.share(0, n)) {
        T sum = x(i, j);
        TLE_UNROLL for (int k = i; k < n; ++k) sum = plus_product(sum, inverse(i, k), column[k]);
        x(i, j) = sum;
      }
      team.sync();
    }
  }
};

}  // namespace tle
