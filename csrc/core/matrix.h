// Views of the matrices and vectors in a kernel's workspace.
#pragma once

#include "core/complex.h"

namespace tle {

// Hands out one problem's memory. Offsets and strides count words, a word being one R. With a null
// base it only measures, which also works in constant expressions.
template <class R>
struct Workspace {
  R* base = nullptr;
  int words = 0;

  constexpr int take(int count) {
    words += count;
    return words - count;
  }
};

template <class T>
inline constexpr int words_in = is_complex<T> ? 2 : 1;

template <class T>
struct Matrix;

template <class T>
struct Vector {
  Real<T>* base;
  int offset, size, stride;

  constexpr Vector(Real<T>* base, int offset, int size, int stride)
      : base(base), offset(offset), size(size), stride(stride) {}
  constexpr Vector(Workspace<Real<T>>& memory, int size)
      : Vector(memory.base, memory.take(size * words_in<T>), size, words_in<T>) {}
#ifdef __clang__  // as for Matrix
  constexpr Vector(const Vector& x) : Vector(x.base, x.offset, x.size, x.stride) {}
  Vector& operator=(const Vector&) = default;
#endif

  TLE_OP T& operator[](int i) const { return *reinterpret_cast<T*>(base + offset + i * stride); }
  constexpr Vector from(int i) const { return {base, offset + i * stride, size - i, stride}; }
  constexpr Matrix<T> as_column() const { return {base, offset, size, 1, stride, 0}; }
};

template <class T>
struct Matrix {
  Real<T>* base;
  int offset, rows, cols, row_stride, col_stride;

  constexpr Matrix(Real<T>* base, int offset, int rows, int cols, int row_stride, int col_stride)
      : base(base),
        offset(offset),
        rows(rows),
        cols(cols),
        row_stride(row_stride),
        col_stride(col_stride) {}
  constexpr Matrix(Workspace<Real<T>>& memory, int rows, int cols)
      : Matrix(memory.base, memory.take(rows * pitch(cols)), rows, cols, pitch(cols), words_in<T>) {
  }
#ifdef __clang__
  // Clang elides a trivial copy into an argument. The kernel that holds the view must then stay in
  // memory, where its sizes are no longer constants.
  constexpr Matrix(const Matrix& a)
      : Matrix(a.base, a.offset, a.rows, a.cols, a.row_stride, a.col_stride) {}
  Matrix& operator=(const Matrix&) = default;
#endif

  TLE_OP T& operator()(int i, int j) const {
    return *reinterpret_cast<T*>(base + offset + i * row_stride + j * col_stride);
  }

  constexpr Vector<T> row(int i) const { return {base, offset + i * row_stride, cols, col_stride}; }
  constexpr Vector<T> col(int j) const { return transposed().row(j); }
  constexpr Matrix transposed() const { return {base, offset, cols, rows, col_stride, row_stride}; }

  // The block whose first entry is (i, j).
  constexpr Matrix from(int i, int j) const {
    return {base,      offset + i * row_stride + j * col_stride, rows - i, cols - j, row_stride,
            col_stride};
  }
  constexpr Matrix first_cols(int count) const {
    return {base, offset, rows, count, row_stride, col_stride};
  }
  constexpr Matrix upside_down() const {
    return {base, offset + (rows - 1) * row_stride, rows, cols, -row_stride, col_stride};
  }
  // Rows and columns in reverse order, which turns an upper triangle into a lower one.
  constexpr Matrix reversed() const {
    return upside_down().transposed().upside_down().transposed();
  }

 private:
  // An odd row length spreads a column over the CPU's cache sets and the GPU's memory banks.
  static constexpr int pitch(int cols) { return (cols > 4 ? cols | 1 : cols) * words_in<T>; }
};

}  // namespace tle
