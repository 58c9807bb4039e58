// What a kernel is, to the drivers that run it.
//
// A kernel is a struct template over its element type T, in csrc/kernels/<name>.h, with
//
//   Workspace<Real<T>>& memory; Problem p;   its first members, from which the others are built
//   a constexpr constructor from those two   nvcc cannot evaluate it as an aggregate
//   family                                   its row in core/tuning.h
//   declare(Layout&)                         which of its matrices are the inputs and the outputs
//   run(team)                                the mathematics; returns each lane's `info`
//
// A driver copies the inputs into the workspace, calls `run`, and copies the outputs back, as NaN
// where `info` is not zero.
#pragma once

#include "core/matrix.h"
#include "core/tuning.h"

namespace tle {

inline constexpr int kInfoNonFinite = 1 << 30;  // exact in float, and above any LAPACK code
inline constexpr int kMaxInputs = 6, kMaxOperands = 7;

// The first input is m x n. A kernel with right-hand sides has k of them, in its second input.
struct Problem {
  int m, n, k;
  int flags;

  constexpr bool has(int flag) const { return (flags & flag) != 0; }
  constexpr int shorter() const { return m < n ? m : n; }
  constexpr int longer() const { return m < n ? n : m; }
};

// Where a tensor's matrix (rank 2), vector (rank 1) or number (rank 0) lies in the workspace.
struct Operand {
  int offset = 0, rows = 0, cols = 0, row_stride = 0, col_stride = 0;
  int parts = 1;  // 2 if complex
  int rank = 2;

  constexpr int words() const { return rows * cols * parts; }
  constexpr int slot(int i, int j, int part) const {
    return offset + i * row_stride + j * col_stride + part;
  }
};

struct Layout {
  Operand operands[kMaxOperands] = {};  // the inputs, then the outputs
  int inputs = 0, count = 0;
  int words = 0;
  bool returns_info = false;

  template <class View>
  constexpr void input(View view, int rank = 2) {
    output(view, rank);
    ++inputs;
  }
  template <class T>
  constexpr void output(Matrix<T> a, int rank = 2) {
    operands[count++] = {a.offset, a.rows, a.cols, a.row_stride, a.col_stride, words_in<T>, rank};
  }
  template <class T>
  constexpr void output(Vector<T> x, int rank) {
    output(x.as_column(), rank);
  }
};

template <template <class> class Kernel, class T>
constexpr Layout layout_of(Problem problem) {
  Workspace<Real<T>> memory;
  Layout layout;
  Kernel<T>{memory, problem}.declare(layout);
  layout.words = memory.words;
  return layout;
}

template <template <class> class Kernel, class T, class Team>
TLE_FN Real<T> run_kernel(Team team, Real<T>* base, Problem problem) {
  Workspace<Real<T>> memory{base};
  return Kernel<T>{memory, problem}.run(team);
}

// The `info` of a matrix: kInfoNonFinite takes precedence over the algorithm's own code.
template <class R>
TLE_OP R info_of(Mask<R> finite, R code) {
  return select(finite, code, R(kInfoNonFinite));
}

}  // namespace tle
