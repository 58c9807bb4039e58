// The instructions of a tape. Each is a run of int32 words, whose first is an opcode.
//
// A register holds one value of each item of a tile: a truth value as a bit, a float, a double, or
// an integer of any dtype as an int64. The last two take two adjacent registers.
//
//   elementwise   result, operands...
//   products      n, scale, (result, addend) for each of r x c sums, n times (r + c) factors
//   call          site, count, then the kernel's input, output and info registers
//   load          result, buffer, offset, scale, index, whether all items have the same index
//   store, add    the same, with the value in the place of the result
//   clear         buffer
//   loop          step, saved, condition, words to the end of its `repeat`
//   repeat        step, saved, condition, words back to the body, most steps
//   hold          result, operand
//
// `products` sets result(i, j) = addend(i, j) + scale * (sum over k of left(k, i) * right(k, j)).
// A buffer's word is offset + scale * index. Out of range, a load reads word 0, and a write is
// lost. A loop runs for the items whose condition has held so far, and `saved` keeps those of the
// enclosing one. Only `hold`, a copy, and the writes to buffers leave the other items alone.
// Every instruction reads an item's operands before it writes, so registers may be reused at once.
#pragma once

#include "core/scalar.h"

// X(name, the result's kind and then the operands', value in terms of x, y and z)
// r stands for float and for double, each with an opcode; i is int64, and b a truth value.
#define TLE_OF_REALS(X)                               \
  X(copy, "rr", x)                                    \
  X(neg, "rr", -x)                                    \
  X(abs, "rr", abs(x))                                \
  X(sqrt, "rr", sqrt(x))                              \
  X(add, "rrr", x + y)                                \
  X(sub, "rrr", x - y)                                \
  X(mul, "rrr", (x) * (y))                            \
  X(div, "rrr", x / y)                                \
  X(max, "rrr", select(x != x, x, max(x, y)))         \
  X(min, "rrr", select(x != x, x, min(x, y)))         \
  X(copysign, "rrr", flip_sign(abs(x), y))            \
  X(eq, "brr", x == y)                                \
  X(ne, "brr", x != y)                                \
  X(lt, "brr", x < y)                                 \
  X(le, "brr", x <= y)                                \
  X(select, "rbrr", select(x, y, z))                  \
  X(product_plus, "rrrr", rounded_product(x, y) + z)  \
  X(product_minus, "rrrr", rounded_product(x, y) - z) \
  X(minus_product, "rrrr", z - rounded_product(x, y))

// X(name in <cmath>, kinds, accuracy in the name of SLEEF's version)
#define TLE_UNARY_FUNCTIONS(X) \
  X(exp, "rr", u10)            \
  X(expm1, "rr", u10)          \
  X(log, "rr", u10)            \
  X(log1p, "rr", u10)          \
  X(log2, "rr", u10)           \
  X(log10, "rr", u10)          \
  X(sin, "rr", u10)            \
  X(cos, "rr", u10)            \
  X(tan, "rr", u10)            \
  X(asin, "rr", u10)           \
  X(acos, "rr", u10)           \
  X(atan, "rr", u10)           \
  X(tanh, "rr", u10)           \
  X(atanh, "rr", u10)          \
  X(erf, "rr", u10)            \
  X(erfc, "rr", u15)           \
  X(lgamma, "rr", u10)         \
  X(floor, "rr", )             \
  X(ceil, "rr", )              \
  X(trunc, "rr", )             \
  X(rint, "rr", )
#define TLE_BINARY_FUNCTIONS(X) X(atan2, "rrr", u10) X(hypot, "rrr", u05) X(pow, "rrr", u10)

// SLEEF's versions of these do not cover the whole range of their arguments.
#define TLE_UNARY_BY_LANES(X) X(sinh, "rr", ) X(cosh, "rr", ) X(asinh, "rr", ) X(acosh, "rr", )
#define TLE_BINARY_BY_LANES(X) X(fmod, "rrr", )

#define TLE_FUNCTIONS(X) \
  TLE_UNARY_FUNCTIONS(X) TLE_BINARY_FUNCTIONS(X) TLE_UNARY_BY_LANES(X) TLE_BINARY_BY_LANES(X)

// These have one opcode each, and f and d stand for float and double. x and y are vectors of
// unsigned lanes, which wrap around. An integer is copied and selected as if it were a double.
#define TLE_OF_INTEGERS(X)                            \
  X(add_int, "iii", x + y)                            \
  X(sub_int, "iii", x - y)                            \
  X(mul_int, "iii", (x) * (y))                        \
  X(and_int, "iii", (x) & (y))                        \
  X(or_int, "iii", x | y)                             \
  X(xor_int, "iii", x ^ y)                            \
  X(shl_int, "iii", x << (y & 63))                    \
  X(shr_int, "iii", Words(Longs(x) >> Longs(y & 63))) \
  X(eq_int, "bii", truth_of(Longs(x) == Longs(y)))    \
  X(ne_int, "bii", truth_of(Longs(x) != Longs(y)))    \
  X(lt_int, "bii", truth_of(Longs(x) < Longs(y)))     \
  X(le_int, "bii", truth_of(Longs(x) <= Longs(y)))

// x, y and z hold a bit for each item.
#define TLE_OF_TRUTHS(X)        \
  X(copy_bool, "bb", x)         \
  X(not_bool, "bb", ~x)         \
  X(and_bool, "bbb", (x) & (y)) \
  X(or_bool, "bbb", x | y)      \
  X(xor_bool, "bbb", x ^ y)     \
  X(select_bool, "bbbb", ((x) & (y)) | (~x & z))

// x and y are one item's values. Division by zero gives zero; the program reports it.
#define TLE_OF_EACH_ITEM(X)                                                  \
  X(div_int, "iii", y == 0 ? 0 : y == -1 ? int64_t(0 - uint64_t(x)) : x / y) \
  X(fmod_int, "iii", y == 0 || y == -1 ? 0 : x % y)                          \
  X(float_to_double, "df", double(x))                                        \
  X(double_to_float, "fd", float(x))                                         \
  X(int_to_float, "fi", float(x))                                            \
  X(int_to_double, "di", double(x))                                          \
  X(float_to_int, "if", abs(x) < 0x1p63f ? int64_t(x) : INT64_MIN)           \
  X(double_to_int, "id", abs(x) < 0x1p63 ? int64_t(x) : INT64_MIN)           \
  X(round_half, "ff", rounded_to_half(x))                                    \
  X(round_bfloat, "ff", rounded_to_bfloat(x))

#define TLE_TWINS(X) TLE_OF_REALS(X) TLE_FUNCTIONS(X)
#define TLE_SINGLES(X) TLE_OF_INTEGERS(X) TLE_OF_TRUTHS(X) TLE_OF_EACH_ITEM(X)

namespace tle::tape {

inline constexpr int kMaxRows = 3, kMaxCols = 4;  // of the sums in one `products`

enum Opcode : int32_t {
#define TLE_TWIN(name, kinds, _) op_##name##_float, op_##name##_double,
#define TLE_SINGLE(name, kinds, _) op_##name,
  TLE_TWINS(TLE_TWIN) TLE_SINGLES(TLE_SINGLE)
#undef TLE_SINGLE
#undef TLE_TWIN
      op_hold_float,
  op_hold_double,
  op_hold_bool,
  op_call,
  op_load,
  op_store,
  op_add,
  op_clear,
  op_loop,
  op_repeat,
  // Plus (r - 1) * kMaxCols + (c - 1), and kTileShapes times: 1 for double, 2 to round each term.
  op_products,
  op_end = op_products + 4 * kMaxRows * kMaxCols,
};
inline constexpr int kTileShapes = kMaxRows * kMaxCols;

}  // namespace tle::tape
