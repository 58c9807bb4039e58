// A kernel together with its problem, which is what the GPU's drivers are templates over.
#pragma once

#include "core/batch.h"

namespace tle {

// The sizes and options are constants.
template <template <class> class Kernel, class T, int M, int N, int K, int kFlags>
struct Fixed {
  using S = Real<T>;
  static constexpr Layout kLayout = layout_of<Kernel, T>({M, N, K, kFlags});
  static constexpr int kInputs = kLayout.inputs, kOperands = kLayout.count, kWords = kLayout.words;

  struct Registers {
    S words[kWords];
  };

  static TLE_FN Problem problem(const Launch&) { return {M, N, K, kFlags}; }
  static TLE_FN int words(const Launch&) { return kWords; }

  template <int I>
  static TLE_FN Operand operand(const Launch&) {
    constexpr Operand a = kLayout.operands[I];
    return a;
  }

  template <class Team>
  static TLE_FN S run(Team team, S* workspace, Problem = {}) {
    return run_kernel<Kernel, T>(team, workspace, {M, N, K, kFlags});
  }
};

// The sizes come with the launch. So do the options, unless they are given here.
template <template <class> class Kernel, class T, int kFlags = -1>
struct AnySize {
  using S = Real<T>;
  static constexpr int kInputs = Kernel<T>::signature.inputs,
                       kOperands = Kernel<T>::signature.count;

  static TLE_FN Problem problem(const Launch& launch) {
    const Problem p = launch.problem;
    return {p.m, p.n, p.k, kFlags < 0 ? p.flags : kFlags};
  }
  static TLE_FN int words(const Launch& launch) { return launch.layout.words; }

  template <int I>
  static TLE_FN Operand operand(const Launch& launch) {
    return launch.layout.operands[I];
  }

  template <class Team>
  static TLE_FN S run(Team team, S* workspace, Problem p) {
    return run_kernel<Kernel, T>(team, workspace, p);
  }
};

// Calls move(operand, its tensor) for operands I to kEnd, in code that has no loop.
template <class Sized, int I, int kEnd, class Move>
TLE_FN void for_each_operand(const Launch& launch, const Move& move) {
  if constexpr (I < kEnd) {
    move(Sized::template operand<I>(launch), launch.tensors[I]);
    for_each_operand<Sized, I + 1, kEnd>(launch, move);
  }
}

}  // namespace tle

// Marks a lambda that must be inlined, so that the constants which it is given stay constants.
#ifdef __CUDACC__
#define TLE_INLINED __attribute__((always_inline))
#else
#define TLE_INLINED
#endif
