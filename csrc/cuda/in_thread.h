// A kernel as a function that one GPU thread calls.
#pragma once

#include "algorithms/registers.h"
#include "cuda/sizes.h"
#include "cuda/words.h"

namespace tle {

struct OneThread : Solo {};
template <>
inline constexpr bool is_solo<OneThread> = true;
template <>
inline constexpr bool in_registers<OneThread> = true;

// Sized is a Fixed. The operands follow each other in two arrays, in the order of for_each_word,
// with integers held as real numbers. An input whose bit is set in kAbsent takes no words and is
// zero. An output that the options leave out takes none either, and `info` is always the last word.
template <class Sized, int kAbsent = 0>
struct InThread {
  using S = typename Sized::S;

  static TLE_FN void run(const S* inputs, S* outputs) {
    typename Sized::Registers workspace;
    read<0>(inputs, workspace.words);
    const S info = Sized::run(OneThread(), workspace.words);
    write<Sized::kInputs>(outputs, workspace.words, info);
  }

 private:
  template <int I>
  static TLE_FN void read(const S* next, S* workspace) {
    if constexpr (I < Sized::kInputs) {
      constexpr Operand constant = Sized::kLayout.operands[I];
      const Operand a = constant;
      for_each_word(a, [&](int i, int j, int part) {
        workspace[a.slot(i, j, part)] = kAbsent >> I & 1 ? S(0) : *next++;
      });
      read<I + 1>(next, workspace);
    }
  }

  template <int I>
  static TLE_FN void write(S* next, const S* workspace, S info) {
    if constexpr (I < Sized::kOperands) {
      constexpr Operand constant = Sized::kLayout.operands[I];
      const Operand a = constant;
      if (a.wanted) {
        for_each_word(a, [&](int i, int j, int part) {
          const S x = workspace[a.slot(i, j, part)];
          *next++ = a.integer ? x : published(x, info);
        });
      }
      write<I + 1>(next, workspace, info);
    } else {
      *next = info;
    }
  }
};

}  // namespace tle
