// Elementary functions of a pack: SLEEF's, which torch's x86 libraries export for the code that
// torch.compile generates, and otherwise the C library's, a lane at a time.
#pragma once

#include "cpu/pack.h"
#include "tape/interpreter.h"

namespace tle::tape {

template <Opcode op, class S>
__attribute__((noinline)) Pack<S> by_lanes(Pack<S> x, Pack<S> y) {
  for (int lane = 0; lane < kLanes<S>; ++lane)
    x.v[lane] = scalar_function<op>(x.v[lane], y.v[lane]);
  return x;
}

template <Opcode op>
struct PackFunction {
  template <class S>
  static Pack<S> of(Pack<S> x, Pack<S> y) {
    return by_lanes<op>(x, y);
  }
};

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define TLE_SLEEF_FLOATS(name, accuracy) Sleef_##name##f16_##accuracy##avx512f
#define TLE_SLEEF_DOUBLES(name, accuracy) Sleef_##name##d8_##accuracy##avx512f
#else
#define TLE_SLEEF_FLOATS(name, accuracy) Sleef_##name##f8_##accuracy##avx2
#define TLE_SLEEF_DOUBLES(name, accuracy) Sleef_##name##d4_##accuracy##avx2
#endif
#define TLE_TYPES_1(V) V
#define TLE_TYPES_2(V) V, V
// The symbols are weak, because they are outside the stable ABI: the library loads without them.
#define TLE_DECLARE(symbol, V, operands) \
  extern "C" __attribute__((weak, visibility("default"))) V symbol(TLE_TYPES_##operands(V));
#define TLE_OVERLOAD(symbol, S, name, operands)               \
  static Pack<S> of(Pack<S> first, Pack<S> second) {          \
    [[maybe_unused]] const auto x = first.v, y = second.v;    \
    return symbol ? Pack<S>(symbol(TLE_ARGUMENTS_##operands)) \
                  : by_lanes<op_##name>(first, second);       \
  }
#define TLE_SLEEF(name, operands, accuracy)                                 \
  TLE_DECLARE(TLE_SLEEF_FLOATS(name, accuracy), Floats, operands)           \
  TLE_DECLARE(TLE_SLEEF_DOUBLES(name, accuracy), Doubles, operands)         \
  template <>                                                               \
  struct PackFunction<op_##name> {                                          \
    TLE_OVERLOAD(TLE_SLEEF_FLOATS(name, accuracy), float, name, operands)   \
    TLE_OVERLOAD(TLE_SLEEF_DOUBLES(name, accuracy), double, name, operands) \
  };
TLE_VECTOR_FUNCTIONS(TLE_SLEEF)
#endif

}  // namespace tle::tape
