// Executes instructions (instructions.h) on a tile of items.
#pragma once

#include "algorithms/narrow_floats.h"
#include "cpu/driver.h"
#include "tape/buffers.h"
#include "tape/functions.h"

#define TLE_EVERY _Pragma("GCC unroll 16")

namespace tle::tape {

// An instruction's kinds are types here, so that one template serves all that have the same.
constexpr int letter(const char* kinds, int place) {
  return place < int(std::string_view(kinds).size()) ? kinds[place] : 0;
}
#define TLE_KINDS(kinds) letter(kinds, 0), letter(kinds, 1), letter(kinds, 2), letter(kinds, 3)

// One operand's packs, of type V. A missing operand reads as zero.
template <int Kind, class S, class V>
struct Source {
  const V* packs;
  Truths bits;

  template <class M>
  TLE_OP Source(const M& machine, const int32_t* index)
      : packs(Kind ? machine.template at<V>(*index) : nullptr),
        bits(Kind == 'b' ? *reinterpret_cast<const Truths*>(packs) : 0) {}

  TLE_OP auto operator[](int t) const {
    if constexpr (Kind == 'b') {
      return mask_of<S>(bits >> t * kLanes<S>);
    } else if constexpr (Kind == 0) {
      return V{};
    } else {
      return packs[t];
    }
  }
};

template <class S, class V, int R, int X, int Y, int Z, class M, class Value>
TLE_OP const int32_t* on_packs(const M& machine, const int32_t* code, Value value) {
  const Source<X, S, V> x(machine, code + 2);
  const Source<Y, S, V> y(machine, code + 3);
  const Source<Z, S, V> z(machine, code + 4);
  if constexpr (R == 'b') {
    Truths bits = 0;
    TLE_EVERY for (int t = 0; t < M::template kPacks<S>; ++t) {
      bits |= bits_of(value(x[t], y[t], z[t])) << t * kLanes<S>;
    }
    *machine.template at<Truths>(code[1]) = bits;
  } else {
    V* const result = machine.template at<V>(code[1]);
    TLE_EVERY for (int t = 0; t < M::template kPacks<S>; ++t) result[t] = value(x[t], y[t], z[t]);
  }
  return code + 3 + (Y != 0) + (Z != 0);
}

template <int R, int X, int Y, int Z, class M, class Value>
TLE_OP const int32_t* on_truths(const M& machine, const int32_t* code, Value value) {
  const auto read = [&](int place) { return *machine.template at<Truths>(code[place]); };
  *machine.template at<Truths>(code[1]) = value(read(2), Y ? read(3) : 0, Z ? read(4) : 0);
  return code + 3 + (Y != 0) + (Z != 0);
}

template <int Kind>
using OfKind =
    std::conditional_t<Kind == 'f', float, std::conditional_t<Kind == 'd', double, int64_t>>;

// The compiler vectorizes those loops that the instruction set can do.
template <int R, int X, int Y, int Z, class M, class Value>
__attribute__((noinline)) const int32_t* on_items(M machine, const int32_t* code, Value value) {
  const auto* const x = machine.template at<OfKind<X>>(code[2]);
  const auto* const y = machine.template at<OfKind<X>>(code[Y ? 3 : 2]);
  OfKind<R> result[M::kItems];
  for (int item = 0; item < M::kItems; ++item) result[item] = value(x[item], y[item]);
  memcpy(machine.template at<OfKind<R>>(code[1]), result, sizeof result);
  return code + 3 + (Y != 0);
}

template <class S, class M>
TLE_OP const int32_t* hold(const M& machine, const int32_t* code, Truths active) {
  Pack<S>* const result = machine.template at<Pack<S>>(code[1]);
  const Pack<S>* const x = machine.template at<Pack<S>>(code[2]);
  TLE_EVERY for (int t = 0; t < M::template kPacks<S>; ++t) {
    result[t] = select(mask_of<S>(active >> t * kLanes<S>), x[t], result[t]);
  }
  return code + 3;
}

template <class S, bool kRounds, int Rows, int Cols, class M>
TLE_OP const int32_t* products(const M& machine, const int32_t* code) {
  using R = Pack<S>;
  constexpr int packs = M::template kPacks<S>;
  constexpr int room = (kPackBytes == 64 ? 28 : 14) / ((Rows + 1) * Cols);
  constexpr int P = std::min(packs, room >= 4 ? 4 : room >= 2 ? 2 : 1);
  const auto at = [&](int32_t index) { return machine.template at<R>(index); };
  const int32_t* const targets = code + 3;
  const int32_t* const first = targets + 2 * Rows * Cols;
  const int32_t* const last = first + code[1] * (Rows + Cols);

  _Pragma("GCC unroll 1") for (int plane = 0; plane < packs; plane += P) {
    R sums[Rows * Cols][P];
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      TLE_EVERY for (int t = 0; t < P; ++t) sums[e][t] = R(0);
    }
    for (const int32_t* factors = first; factors != last; factors += Rows + Cols) {
      R right[Cols][P];
      TLE_EVERY for (int j = 0; j < Cols; ++j) {
        TLE_EVERY for (int t = 0; t < P; ++t) right[j][t] = at(factors[Rows + j])[plane + t];
      }
      TLE_EVERY for (int i = 0; i < Rows; ++i) {
        TLE_EVERY for (int t = 0; t < P; ++t) {
          const R left = at(factors[i])[plane + t];
          TLE_EVERY for (int j = 0; j < Cols; ++j) {
            R& sum = sums[i * Cols + j][t];
            sum = kRounds ? rounded_product(left, right[j][t]) + sum : left * right[j][t] + sum;
          }
        }
      }
    }
    const R scale = *at(code[2]);  // 1 or -1
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      const R* addend = at(targets[2 * e + 1]) + plane;
      TLE_EVERY for (int t = 0; t < P; ++t) sums[e][t] = scale * sums[e][t] + addend[t];
    }
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      R* result = at(targets[2 * e]) + plane;
      TLE_EVERY for (int t = 0; t < P; ++t) result[t] = sums[e][t];
    }
  }
  return last;
}

template <class S, class M>
__attribute__((noinline)) void call_kernel(M machine, const Site& site, const int32_t* inputs,
                                           Truths active) {
  using R = Pack<S>;
  const auto at = [&](int32_t index) { return machine.template at<R>(index); };
  R* const workspace = reinterpret_cast<R*>(machine.workspace);
  const size_t given = site.inputs.size(), made = site.outputs.size();
  const int *const to = site.inputs.data(), *const from = site.outputs.data();
  const int32_t* const outputs = inputs + given;
  for (int t = 0; t < M::template kPacks<S>; ++t) {
    if ((active >> t * kLanes<S> & ((1 << kLanes<S>)-1)) == 0) {
      for (size_t e = 0; e <= made; ++e) at(outputs[e])[t] = 0;
      continue;
    }
    for (size_t e = 0; e < given; ++e) workspace[to[e]] = at(inputs[e])[t];
    for (const int slot : site.zeros) workspace[slot] = 0;
    const R info = reinterpret_cast<PackKernel<S>>(site.routine)(workspace, site.problem);
    if (const auto failed = info != 0; any(failed)) {
      for (size_t e = 0; e < made; ++e) {
        R& word = workspace[from[e]];
        if (site.spoils[e]) word = select(failed, R(Limits<S>::nan), word);
      }
    }
    // Adding zero clears the sign of a zero, which is the one thing that other lanes can change.
    for (size_t e = 0; e < made; ++e) at(outputs[e])[t] = workspace[from[e]] + R(0);
    at(outputs[made])[t] = info;
  }
}

// Runs validated code to its `end`, for the items that exist.
template <int Planes>
__attribute__((noinline)) void execute(const Machine<Planes>& state, const int32_t* code) {
  using M = Machine<Planes>;
  const M machine = state;  // which no store can alias
  const auto truths = [&](int place) -> Truths& {
    return *machine.template at<Truths>(code[place]);
  };
  const auto access = [&] { return *reinterpret_cast<const Access*>(code + 1); };
  Truths active = machine.existing();
  for (;;) {
    switch (*code) {
#define TLE_CASE(opcode, ...) \
  case opcode:                \
    code = __VA_ARGS__;       \
    break;
#define TLE_ON_PACKS(opcode, S, V, kinds, value)                                                  \
  TLE_CASE(opcode, on_packs<S, V, TLE_KINDS(kinds)>(                                              \
                       machine, code, [](auto x, auto y, auto z) __attribute__((always_inline)) { \
                         return value;                                                            \
                       }))
#define TLE_REAL(name, kinds, value)                                \
  TLE_ON_PACKS(op_##name##_float, float, Pack<float>, kinds, value) \
  TLE_ON_PACKS(op_##name##_double, double, Pack<double>, kinds, value)
#define TLE_FUNCTION(name, kinds, _) TLE_REAL(name, kinds, pack_##name(x, y))
#define TLE_INTEGER(name, kinds, value) TLE_ON_PACKS(op_##name, double, Words, kinds, value)
#define TLE_TRUTH(name, kinds, value)              \
  TLE_CASE(op_##name, on_truths<TLE_KINDS(kinds)>( \
                          machine, code, [](Truths x, Truths y, Truths z) { return value; }))
#define TLE_EACH(name, kinds, value) \
  TLE_CASE(op_##name, on_items<TLE_KINDS(kinds)>(state, code, [](auto x, auto y) { return value; }))
#define TLE_TILE(variant, S, r, c)                                             \
  TLE_CASE(op_products + variant * kTileShapes + (r - 1) * kMaxCols + (c - 1), \
           products<S, (variant > 1), r, c>(machine, code))
#define TLE_ROW(v, S, r) \
  TLE_TILE(v, S, r, 1) TLE_TILE(v, S, r, 2) TLE_TILE(v, S, r, 3) TLE_TILE(v, S, r, 4)
#define TLE_TILES(v, S) TLE_ROW(v, S, 1) TLE_ROW(v, S, 2) TLE_ROW(v, S, 3)
      TLE_OF_REALS(TLE_REAL)
      TLE_FUNCTIONS(TLE_FUNCTION)
      TLE_OF_INTEGERS(TLE_INTEGER)
      TLE_OF_TRUTHS(TLE_TRUTH)
      TLE_OF_EACH_ITEM(TLE_EACH)
      TLE_TILES(0, float)
      TLE_TILES(1, double)
      TLE_TILES(2, float)
      TLE_TILES(3, double)
      TLE_CASE(op_hold_float, hold<float>(machine, code, active))
      TLE_CASE(op_hold_double, hold<double>(machine, code, active))
      TLE_CASE(op_hold_bool, (truths(1) = (truths(2) & active) | (truths(1) & ~active), code + 3))
      TLE_CASE(op_load, (load(state, access()), code + 7))
      TLE_CASE(op_store, (write<false>(state, access(), active), code + 7))
      TLE_CASE(op_add, (write<true>(state, access(), active), code + 7))
      TLE_CASE(op_clear, (clear(machine.views[code[1]]), code + 2))
      case op_call: {
        const Site& site = machine.sites[code[1]];
        (site.wide ? call_kernel<double, M> : call_kernel<float, M>)(state, site, code + 3, active);
        code += 3 + code[2];
        break;
      }
      case op_loop:
        if (const Truths entering = active & truths(3)) {
          std::fill_n(machine.template at<Words>(code[1]), M::template kPacks<double>, Words{});
          truths(2) = std::exchange(active, entering);
          code += 5;
        } else {
          code += code[4];
        }
        break;
      case op_repeat: {
        Words* const step = machine.template at<Words>(code[1]);
        const uint64_t taken = step[0][0] + 1;
        active &= truths(3);
        if (machine.stop->load(std::memory_order_relaxed)) return;
        if (active && taken < uint64_t(code[5])) {
          std::fill_n(step, M::template kPacks<double>, Words{} + taken);
          code -= code[4];
        } else {
          active = truths(2) & machine.existing();
          code += 6;
        }
        break;
      }
      default:
        return;
    }
  }
}

}  // namespace tle::tape
