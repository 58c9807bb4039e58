// Elementary functions of a pack: SLEEF's, which torch's x86 libraries export for the code that
// torch.compile generates, and otherwise the C library's, a lane at a time.
#pragma once

#include "cpu/pack.h"
#include "tape/instructions.h"

namespace tle::tape {

#define TLE_BY_LANES(function, name, ...)                                            \
  template <class S>                                                                 \
  __attribute__((noinline)) Pack<S> function(Pack<S> x, Pack<S> y) {                 \
    for (int lane = 0; lane < kLanes<S>; ++lane) x.v[lane] = std::name(__VA_ARGS__); \
    return x;                                                                        \
  }
#define TLE_UNARY(name, kinds, _) TLE_BY_LANES(pack_##name, name, x.v[lane])
#define TLE_BINARY(name, kinds, _) TLE_BY_LANES(pack_##name, name, x.v[lane], y.v[lane])
TLE_UNARY_FUNCTIONS(TLE_UNARY)
TLE_UNARY_BY_LANES(TLE_UNARY)
TLE_BINARY_FUNCTIONS(TLE_BINARY)
TLE_BINARY_BY_LANES(TLE_BINARY)
#undef TLE_BINARY
#undef TLE_UNARY

#if defined(__AVX2__)
#if defined(__AVX512F__)
#define TLE_SLEEF_FLOATS(name, accuracy) Sleef_##name##f16_##accuracy##avx512f
#define TLE_SLEEF_DOUBLES(name, accuracy) Sleef_##name##d8_##accuracy##avx512f
#else
#define TLE_SLEEF_FLOATS(name, accuracy) Sleef_##name##f8_##accuracy##avx2
#define TLE_SLEEF_DOUBLES(name, accuracy) Sleef_##name##d4_##accuracy##avx2
#endif
// The symbols are weak, because they are outside the stable ABI: the library loads without them.
#define TLE_OVERLOAD(symbol, S, name, parameters, arguments)                            \
  extern "C" __attribute__((weak, visibility("default"))) Pack<S>::V symbol parameters; \
  TLE_OP Pack<S> pack_##name(Pack<S> x, Pack<S> y) {                                    \
    return symbol ? Pack<S>(symbol arguments) : pack_##name<S>(x, y);                   \
  }
#define TLE_UNARY(name, kinds, accuracy)                                       \
  TLE_OVERLOAD(TLE_SLEEF_FLOATS(name, accuracy), float, name, (Floats), (x.v)) \
  TLE_OVERLOAD(TLE_SLEEF_DOUBLES(name, accuracy), double, name, (Doubles), (x.v))
#define TLE_BINARY(name, kinds, accuracy)                                                   \
  TLE_OVERLOAD(TLE_SLEEF_FLOATS(name, accuracy), float, name, (Floats, Floats), (x.v, y.v)) \
  TLE_OVERLOAD(TLE_SLEEF_DOUBLES(name, accuracy), double, name, (Doubles, Doubles), (x.v, y.v))
TLE_UNARY_FUNCTIONS(TLE_UNARY)
TLE_BINARY_FUNCTIONS(TLE_BINARY)
#undef TLE_BINARY
#undef TLE_UNARY
#endif

}  // namespace tle::tape
