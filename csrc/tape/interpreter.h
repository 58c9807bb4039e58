// Executes instructions (instructions.h), on any lane type.
//
// A machine has the registers. Each is `planes` values of its lane type `Lane`, so that the cost of
// decoding an instruction is spread over that many. It provides:
//
//   at(register)                   a pointer to the register's planes
//   function<opcode>(x, y)         an elementary function
//   call(site, registers)          a kernel
//   accumulators                   how many values the processor keeps in its own registers
#pragma once

#include "tape/instructions.h"

#if defined(__CUDA_ARCH__)
#define TLE_EVERY _Pragma("unroll")
#elif defined(__CUDACC__)
#define TLE_EVERY
#else
#define TLE_EVERY _Pragma("GCC unroll 16")
#endif

namespace tle::tape {

template <Opcode op, class S>
TLE_FN S scalar_function(S x, S y) {
#define TLE_ARGUMENTS_1 x
#define TLE_ARGUMENTS_2 x, y
#define TLE_FUNCTION(name, operands, _) \
  if constexpr (op == op_##name) x = std::name(TLE_ARGUMENTS_##operands);
  TLE_VECTOR_FUNCTIONS(TLE_FUNCTION)
  TLE_SCALAR_FUNCTIONS(TLE_FUNCTION)
#undef TLE_FUNCTION
  return op == op_narrow ? S(float(x)) : x;
}

template <int Operands, class Machine, class Value>
TLE_OP const int32_t* elementwise(const Machine& machine, const int32_t* code, Value value) {
  const auto* x = machine.at(code[2]);
  const auto* y = Operands > 1 ? machine.at(code[3]) : x;
  const auto* z = Operands > 2 ? machine.at(code[4]) : x;
  auto* result = machine.at(code[1]);
  TLE_EVERY for (int t = 0; t < Machine::planes; ++t) result[t] = value(x[t], y[t], z[t]);
  return code + 2 + Operands;
}

template <int Rows, int Cols, class Machine>
TLE_OP const int32_t* products(const Machine& machine, const int32_t* code) {
  using R = typename Machine::Lane;
  constexpr int room = Machine::accumulators / ((Rows + 1) * Cols);
  constexpr int fitting = room >= 4 ? 4 : room >= 2 ? 2 : 1;
  constexpr int P = fitting < Machine::planes ? fitting : Machine::planes;
  const int32_t* const targets = code + 3;
  const int32_t* const first = targets + 2 * Rows * Cols;
  const int32_t* const last = first + code[1] * (Rows + Cols);

  for (int plane = 0; plane < Machine::planes; plane += P) {
    R sums[Rows * Cols][P];
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      TLE_EVERY for (int t = 0; t < P; ++t) sums[e][t] = R(0);
    }
    for (const int32_t* factors = first; factors != last; factors += Rows + Cols) {
      R right[Cols][P];
      TLE_EVERY for (int j = 0; j < Cols; ++j) {
        TLE_EVERY for (int t = 0; t < P; ++t) right[j][t] =
            machine.at(factors[Rows + j])[plane + t];
      }
      TLE_EVERY for (int i = 0; i < Rows; ++i) {
        TLE_EVERY for (int t = 0; t < P; ++t) {
          const R left = machine.at(factors[i])[plane + t];
          TLE_EVERY for (int j = 0; j < Cols; ++j) {
            sums[i * Cols + j][t] = left * right[j][t] + sums[i * Cols + j][t];
          }
        }
      }
    }
    const R scale = *machine.at(code[2]);  // a constant
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      const R* addend = machine.at(targets[2 * e + 1]) + plane;
      TLE_EVERY for (int t = 0; t < P; ++t) sums[e][t] = scale * sums[e][t] + addend[t];
    }
    TLE_EVERY for (int e = 0; e < Rows * Cols; ++e) {
      R* result = machine.at(targets[2 * e]) + plane;
      TLE_EVERY for (int t = 0; t < P; ++t) result[t] = sums[e][t];
    }
  }
  return last;
}

// Runs validated code, to its `end`.
template <class Machine>
TLE_FN void execute(const Machine machine, const int32_t* code) {
  using R = typename Machine::Lane;
  for (;;) {
    switch (*code) {
#define TLE_CASE(name, operands, value)                                               \
  case op_##name:                                                                     \
    code = elementwise<operands>(machine, code, [](R x, R y, R z) { return value; }); \
    break;
#define TLE_FUNCTION(name, operands, _) \
  TLE_CASE(name, operands, Machine::template function<op_##name>(x, y))
#define TLE_PRODUCTS(r, c)                         \
  case op_products + (r - 1) * kMaxCols + (c - 1): \
    code = products<r, c>(machine, code);          \
    break;
#define TLE_ROW(r) TLE_PRODUCTS(r, 1) TLE_PRODUCTS(r, 2) TLE_PRODUCTS(r, 3) TLE_PRODUCTS(r, 4)
      TLE_ARITHMETIC(TLE_CASE)
      TLE_VECTOR_FUNCTIONS(TLE_FUNCTION)
      TLE_SCALAR_FUNCTIONS(TLE_FUNCTION)
      TLE_FUNCTION(narrow, 1, )
      TLE_ROW(1)
      TLE_ROW(2)
      TLE_ROW(3)
#undef TLE_ROW
#undef TLE_PRODUCTS
#undef TLE_FUNCTION
#undef TLE_CASE
      case op_call:
        machine.call(code[1], code + 3);
        code += 3 + code[2];
        break;
      default:
        return;
    }
  }
}

}  // namespace tle::tape
