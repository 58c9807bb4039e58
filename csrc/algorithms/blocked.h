// What lets the algorithms work on a pack of large matrices, which is many times the size of the
// first cache. They reorder their steps around it, but each entry sees the same operations.
#pragma once

#include "core/team.h"

namespace tle {

// Whether T is a SIMD pack's. A GPU has no such cache to block for.
template <class T>
inline constexpr bool is_packed = !std::is_floating_point_v<Real<T>>;

// In rows: the largest matrix that is not worth cutting in halves, and the largest half to cut no
// more.
inline constexpr int kMostUnhalved = 32, kUnblockedMax = 8;

// Where to cut a size in two: at a whole number of blocks.
constexpr int halfway(int n) { return (n + 7) / 8 * 4; }

// Keeps the compiler from loading x again for each use.
template <class R>
TLE_OP R in_register(R x) {
  return rounded_product(x, R(1));
}

template <class R>
TLE_OP Complex<R> in_register(Complex<R> x) {
  return {in_register(x.re), in_register(x.im)};
}

// c <- c - a b. With kRounded, each product is rounded before it is subtracted.
template <bool kRounded, class T>
__attribute__((noinline)) void subtract_matrix_product(Matrix<T> a, Matrix<T> b, Matrix<T> c) {
  // A few columns of b stay in the cache while a passes by.
  share_in_blocks<T>(Solo(), c.cols, [&](int j, auto columns) {
    constexpr int width = columns;
    share_in_blocks<T>(Solo(), c.rows, [&](int i, auto height) {
      T sum[height][width];
      for (int r = 0; r < height; ++r) {
        for (int s = 0; s < width; ++s) sum[r][s] = c(i + r, j + s);
      }
      for (int k = 0; k < a.cols; ++k) {
        T above[width];
        for (int s = 0; s < width; ++s) above[s] = in_register(b(k, j + s));
        for (int r = 0; r < height; ++r) {
          const T x = in_register(a(i + r, k));
          for (int s = 0; s < width; ++s) {
            const T y = above[s];
            sum[r][s] =
                kRounded ? sum[r][s] - rounded_product(x, y) : minus_product(sum[r][s], x, y);
          }
        }
      }
      for (int r = 0; r < height; ++r) {
        for (int s = 0; s < width; ++s) c(i + r, j + s) = sum[r][s];
      }
    });
  });
}

inline constexpr int kMostSwappedInBlocks = 128;  // rows

template <class T>
constexpr bool swaps_in_blocks(Matrix<T> a) {
  return a.rows > kMostUnhalved && a.rows <= kMostSwappedInBlocks;
}

// Exchanges rows k and swaps[k] for k = first, first + step, ..., short of `end`. A pack's lanes
// choose many different rows, so a few columns at a time take a run of swaps while they are cached.
template <class T>
__attribute__((noinline)) void swap_rows_in_blocks(Matrix<T> a, Vector<Real<T>> swaps, int first,
                                                   int end, int step) {
  using R = Real<T>;
  using S = Scalar<R>;
  constexpr int kLanes = sizeof(R) / sizeof(S), kRun = 32;
  S rows[kRun][kLanes];  // the distinct partners of each swap
  int counts[kRun];
  uint8_t seen[kMostSwappedInBlocks] = {};  // the last swap that listed each row, from 1
  for (; first != end;) {
    const int run = (end - first) * step < kRun ? (end - first) * step : kRun;
    for (int t = 0; t < run; ++t) {
      const int k = first + t * step;
      S lanes[kLanes];
      memcpy(lanes, &swaps[k], sizeof lanes);
      counts[t] = 0;
      seen[k] = k + 1;
      for (const S row : lanes) {
        rows[t][counts[t]] = row;
        counts[t] += seen[int(row)] != k + 1;
        seen[int(row)] = k + 1;
      }
    }
    share_in_blocks<T>(Solo(), a.cols, [&](int j, auto width) {
      for (int t = 0, k = first; t < run; ++t, k += step) {
        const R partner = swaps[k];
        T held[width], taken[width];
        for (int c = 0; c < width; ++c) taken[c] = held[c] = a(k, j + c);
        for (int r = 0; r < counts[t]; ++r) {
          const auto chosen = partner == R(rows[t][r]);
          const Vector<T> row = a.row(int(rows[t][r]));
          for (int c = 0; c < width; ++c) {
            const T x = row[j + c];
            taken[c] = select(chosen, x, taken[c]);
            row[j + c] = select(chosen, held[c], x);
          }
        }
        for (int c = 0; c < width; ++c) a(k, j + c) = taken[c];
      }
    });
    first += run * step;
  }
}

// The leading rows x cols block.
template <class T>
constexpr Matrix<T> corner(Matrix<T> a, int rows, int cols) {
  return {a.base, a.offset, rows, cols, a.row_stride, a.col_stride};
}

}  // namespace tle
