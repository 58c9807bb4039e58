// What a kernel is, to the drivers that run it.
//
// A kernel is a struct template over its element type T, in csrc/kernels/<name>.h, with
//
//   signature                                its operands and options (core/signature.h)
//   family                                   its row in core/tuning.h
//   break_even                               optional: when it beats ATen beyond 32x32 (there too)
//   is_product                               optional: true if bindings/product_plan.h decides
//   Workspace<Real<T>>& memory; Problem p;   its first members, from which the others are built
//   a constexpr constructor from those two   NVRTC cannot evaluate it as an aggregate
//   layout()                                 the views that hold the signature's operands, in order
//   run(team)                                the mathematics; returns each lane's `info`
//
// A driver copies the inputs into the workspace, calls `run`, and copies the outputs back, as NaN
// where `info` is not zero. Integer outputs are copied as they are, so they must be whole numbers.
#pragma once

#include "core/matrix.h"
#include "core/signature.h"
#include "core/tuning.h"

namespace tle {

// Both are exact in float, and above any LAPACK code.
inline constexpr int kInfoNonFinite = 1 << 30, kInfoOutsideDomain = 1 << 29;

// The values of a signature's letters, and its options.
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
  bool integer = false;
  bool wanted = true;  // false for an output that the options leave out

  constexpr Operand() = default;
  template <class T>
  constexpr Operand(Matrix<T> a)
      : offset(a.offset),
        rows(a.rows),
        cols(a.cols),
        row_stride(a.row_stride),
        col_stride(a.col_stride),
        parts(words_in<T>) {}
  template <class T>
  constexpr Operand(Vector<T> x) : Operand(x.as_column()) {}

  constexpr int words() const { return rows * cols * parts; }
  constexpr int slot(int i, int j, int part) const {
    return offset + i * row_stride + j * col_stride + part;
  }
};

struct Layout {
  Operand operands[kMaxOperands] = {};  // the inputs, then the outputs
  int inputs = 0, count = 0;
  int words = 0;  // of the whole workspace

  constexpr Layout() = default;
  template <class... Views>
  constexpr Layout(Operand first, Views... views)
      : operands{first, Operand(views)...}, count(1 + sizeof...(Views)) {}
};

template <template <class> class Kernel, class T>
constexpr Layout layout_of(Problem problem) {
  constexpr Signature signature = Kernel<T>::signature;
  Workspace<Real<T>> memory;
  Layout layout = Kernel<T>{memory, problem}.layout();
  layout.inputs = signature.inputs;
  layout.words = memory.words;
  for (int i = 0; i < layout.count; ++i) {
    const Signature::Entry entry = signature.entries[i];
    layout.operands[i].rank = entry.rank;
    layout.operands[i].integer = entry.integer;
    layout.operands[i].wanted = entry.needs == 0 || problem.has(entry.needs);
  }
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
