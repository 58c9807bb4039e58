// The matrix product.
#pragma once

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

// c <- a b.
template <class Team, class A, class B, class T>
TLE_FN void multiply(Team team, A a, B b, Matrix<T> c) {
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
            sum[r][s] = plus_product(sum[r][s], a(i + r, k), b(k, j + s));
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
