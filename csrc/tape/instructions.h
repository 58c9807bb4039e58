// The instructions of a tape. Each is a run of int32 words, in which operands are the numbers of
// registers. A register holds one real number of one item; truth values are 0 and 1.
//
//   elementwise   opcode, result, operands...
//   products      opcode, n, scale, (result, addend) for each of r x c sums, n times (r + c)
//   factors call          opcode, site, count, then the kernel's input, output and info registers
//
// `products` sets result(i, j) = addend(i, j) + scale * (sum over k of left(k, i) * right(k, j)).
// Every instruction reads all of its operands before it writes, so registers may be reused at once.
#pragma once

#include "core/scalar.h"

// X(name, operands, value in terms of x, y and z)
#define TLE_ARITHMETIC(X)                 \
  X(copy, 1, x)                           \
  X(neg, 1, -x)                           \
  X(abs, 1, abs(x))                       \
  X(sqrt, 1, sqrt(x))                     \
  X(add, 2, x + y)                        \
  X(sub, 2, x - y)                        \
  X(mul, 2, (x) * (y))                    \
  X(div, 2, x / y)                        \
  X(max, 2, select(x != x, x, max(x, y))) \
  X(min, 2, select(x != x, x, min(x, y))) \
  X(copysign, 2, flip_sign(abs(x), y))    \
  X(eq, 2, select(x == y, R(1), R(0)))    \
  X(ne, 2, select(x == y, R(0), R(1)))    \
  X(lt, 2, select(x < y, R(1), R(0)))     \
  X(le, 2, select(x <= y, R(1), R(0)))    \
  X(both, 2, min(x, y))                   \
  X(either, 2, max(x, y))                 \
  X(select, 3, select(x == R(0), z, y))   \
  X(product_plus, 3, (x) * (y) + z)       \
  X(product_minus, 3, (x) * (y) - z)      \
  X(minus_product, 3, z - (x) * (y))

// X(name in <cmath>, operands, accuracy in the name of SLEEF's version)
#define TLE_VECTOR_FUNCTIONS(X) \
  X(exp, 1, u10)                \
  X(expm1, 1, u10)              \
  X(log, 1, u10)                \
  X(log1p, 1, u10)              \
  X(log2, 1, u10)               \
  X(log10, 1, u10)              \
  X(sin, 1, u10)                \
  X(cos, 1, u10)                \
  X(tan, 1, u10)                \
  X(asin, 1, u10)               \
  X(acos, 1, u10)               \
  X(atan, 1, u10)               \
  X(tanh, 1, u10)               \
  X(atanh, 1, u10)              \
  X(erf, 1, u10)                \
  X(erfc, 1, u15)               \
  X(floor, 1, )                 \
  X(ceil, 1, )                  \
  X(trunc, 1, )                 \
  X(rint, 1, )                  \
  X(atan2, 2, u10)              \
  X(hypot, 2, u05)              \
  X(pow, 2, u10)

// SLEEF's versions of these do not cover the whole range of their arguments.
#define TLE_SCALAR_FUNCTIONS(X) X(sinh, 1, ) X(cosh, 1, ) X(asinh, 1, ) X(acosh, 1, ) X(fmod, 2, )

// `narrow` rounds to float32.
#define TLE_ELEMENTWISE(X) \
  TLE_ARITHMETIC(X) TLE_VECTOR_FUNCTIONS(X) TLE_SCALAR_FUNCTIONS(X) X(narrow, 1, )

namespace tle::tape {

inline constexpr int kMaxRows = 3, kMaxCols = 4;  // of the sums in one `products`

enum Opcode : int32_t {
#define TLE_OPCODE(name, operands, _) op_##name,
  TLE_ELEMENTWISE(TLE_OPCODE)
#undef TLE_OPCODE
      op_call,
  op_products,  // plus (r - 1) * kMaxCols + (c - 1)
  op_end = op_products + kMaxRows * kMaxCols,
};

}  // namespace tle::tape
