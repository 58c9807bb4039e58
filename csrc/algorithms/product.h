// The matrix product.
#pragma once

#include "core/kernel.h"
#include "core/team.h"

namespace tle {

// The conjugate transpose of a matrix, as a factor of a product.
template <class T>
struct Adjoint {
  Matrix<T> of;
  int cols;

  TLE_OP explicit Adjoint(Matrix<T> matrix) : of(matrix), cols(matrix.rows) {}
  TLE_OP T operator()(int i, int j) const { return conj(of(j, i)); }
};

// A GPU's members take tiles of c, and so load half as much from shared memory as for rows. A
// tile's rows and columns are spread evenly, which puts neighbouring members on different banks.
template <class Team, class A, class B, class T>
TLE_FN void multiply_in_tiles(Team team, A a, B b, Matrix<T> c) {
  constexpr int height = 4, width = 4 / words_in<T>;
  const unsigned down = (c.rows + height - 1) / height, across = (c.cols + width - 1) / width;
  for (unsigned tile = team.rank; tile < down * across; tile += team.size) {
    const auto row = [&, first = tile / across](int r) { return int(first + r * down); };
    const auto col = [&, first = tile % across](int s) { return int(first + s * across); };
    T sum[height][width];
    TLE_UNROLL for (int r = 0; r < height; ++r) {
      TLE_UNROLL for (int s = 0; s < width; ++s) sum[r][s] = zero<T>();
    }
    for (int k = 0; k < a.cols; ++k) {
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        const T left = a(row(r) < c.rows ? row(r) : 0, k);
        TLE_UNROLL for (int s = 0; s < width; ++s) {
          sum[r][s] = plus_product(sum[r][s], left, b(k, col(s) < c.cols ? col(s) : 0));
        }
      }
    }
    TLE_UNROLL for (int r = 0; r < height; ++r) {
      TLE_UNROLL for (int s = 0; s < width; ++s) {
        if (row(r) < c.rows && col(s) < c.cols) c(row(r), col(s)) = sum[r][s];
      }
    }
  }
  team.sync();
}

// Below this many terms in all, ATen multiplies a CPU's batches by plain loops that round each
// term. Programs count on that: x . x is then exactly (x * x).sum(), and a distance is not
// negative.
inline constexpr int kLeastBlasTerms = 400;

constexpr bool rounds_each_term(Problem p) { return p.m * p.n * p.k < kLeastBlasTerms; }

// c <- a b. With kRounded, a solo team rounds each term before it is added.
template <bool kRounded = false, class Team, class A, class B, class T>
TLE_FN void multiply(Team team, A a, B b, Matrix<T> c) {
  if constexpr (!is_solo<Team>) {
    if (c.rows > 8 && c.cols > 8) return multiply_in_tiles(team, a, b, c);
  }
  share_in_blocks<T>(team, c.rows, [&](int i, auto rows) {
    constexpr int height = rows;
    share_in_blocks<T>(Solo(), c.cols, [&](int j, auto width) {
      T sum[height][width];
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        TLE_UNROLL for (int s = 0; s < width; ++s) sum[r][s] = zero<T>();
      }
      TLE_UNROLL for (int k = 0; k < a.cols; ++k) {
        TLE_UNROLL for (int r = 0; r < height; ++r) {
          TLE_UNROLL for (int s = 0; s < width; ++s) {
            if constexpr (kRounded) {
              sum[r][s] = sum[r][s] + rounded_product(a(i + r, k), b(k, j + s));
            } else {
              sum[r][s] = plus_product(sum[r][s], a(i + r, k), b(k, j + s));
            }
          }
        }
      }
      TLE_UNROLL for (int r = 0; r < height; ++r) {
        TLE_UNROLL for (int s = 0; s < width; ++s) c(i + r, j + s) = sum[r][s];
      }
    });
  });
  team.sync();
}

}  // namespace tle
