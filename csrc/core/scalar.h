// The scalar lane types, float and double.
//
// Algorithms are templates over a real lane type R: a scalar, or a SIMD pack that holds the same
// entry of several matrices (cpu/pack.h). This file is the vocabulary that both provide.
// Comparisons give a Mask<R>, and data-dependent choices are made with `select` and `any`.
#pragma once

#include "core/standard.h"

#ifdef __CUDACC__
#define TLE_FN __device__ __forceinline__
#define TLE_OP TLE_FN
#else
#define TLE_OP inline __attribute__((always_inline))
// Clang's `flatten` (cpu/unrolled.h) inlines only one level of calls.
#if defined(__clang__) && TLE_UNROLLED
#define TLE_FN TLE_OP
#else
#define TLE_FN inline
#endif
#endif

// Marks a loop that must vanish when its bounds are constants, so that a GPU thread can keep its
// matrix in registers. GCC gets the same effect from its flags.
#if defined(__CUDA_ARCH__)
#define TLE_UNROLL _Pragma("unroll")
#elif defined(__clang__)
#define TLE_UNROLL _Pragma("clang loop unroll(full)")
#else
#define TLE_UNROLL
#endif

// Marks a loop whose body is long enough as it is.
#ifdef __CUDA_ARCH__
#define TLE_ROLLED _Pragma("unroll 1")
#else
#define TLE_ROLLED
#endif

namespace tle {

template <class R>
struct LaneTraits {
  using Scalar = R;
  using Mask = bool;
  using Bits = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;
};
template <class R>
using Scalar = typename LaneTraits<R>::Scalar;
template <class R>
using Mask = typename LaneTraits<R>::Mask;

template <class R>
struct Limits {
  using S = Scalar<R>;
  using Int = typename LaneTraits<S>::Bits;
  static constexpr S ulp = std::numeric_limits<S>::epsilon();
  static constexpr S min = std::numeric_limits<S>::min();
  static constexpr S max = std::numeric_limits<S>::max();
  static constexpr S infinity = std::numeric_limits<S>::infinity();
  static constexpr S nan = std::numeric_limits<S>::quiet_NaN();
  static constexpr S root_min = S(sizeof(S) == 4 ? 0x1p-63 : 0x1p-511);
  static constexpr int fraction_bits = std::numeric_limits<S>::digits - 1;
  static constexpr Int bias = std::numeric_limits<S>::max_exponent - 1;
};

template <class To, class From>
TLE_OP To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TLE_OP bool any(bool mask) { return mask; }

#define TLE_SCALAR_LANE(S)                                            \
  TLE_OP S select(bool mask, S yes, S no) { return mask ? yes : no; } \
  TLE_OP S abs(S x) { return std::fabs(x); }                          \
  TLE_OP S sqrt(S x) { return std::sqrt(x); }                         \
  TLE_OP S max(S x, S y) { return x > y ? x : y; }                    \
  TLE_OP S min(S x, S y) { return x < y ? x : y; }                    \
  TLE_OP S lane_max(S x) { return x; }                                \
  TLE_OP LaneTraits<S>::Bits to_bits(S x) { return reinterpret<LaneTraits<S>::Bits>(x); }
TLE_SCALAR_LANE(float)
TLE_SCALAR_LANE(double)
#undef TLE_SCALAR_LANE

// x y, rounded: the compiler may not fuse it into the addition that follows.
template <class S, std::enable_if_t<std::is_floating_point_v<S>, int> = 0>
TLE_OP S rounded_product(S x, S y) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(S) == 4) {
    return __fmul_rn(x, y);
  } else {
    return __dmul_rn(x, y);
  }
#else
  volatile S product = x * y;
  return product;
#endif
}

// The rest is written once for every lane type, on the bits of its IEEE format.

// The larger of two numbers that are not negative, NaN counting as larger than infinity.
template <class R>
TLE_OP R max_or_nan(R x, R y) {
  const auto a = to_bits(x), b = to_bits(y);
  if constexpr (std::is_floating_point_v<R>) {
    // Unsigned, because a GPU's abs leaves the sign of a double NaN as it is.
    using Unsigned = std::make_unsigned_t<decltype(a)>;
    return Unsigned(a) > Unsigned(b) ? x : y;
  } else {
    return reinterpret<R>(a > b ? a : b);
  }
}

template <class R>
TLE_OP Mask<R> is_finite(R x) {
  return abs(x) <= R(Limits<R>::max);
}

// x, negated where the sign bit of `sign` is set.
template <class R>
TLE_OP R flip_sign(R x, R sign) {
  return reinterpret<R>(to_bits(x) ^ (to_bits(sign) & to_bits(Scalar<R>(-0.0))));
}

}  // namespace tle
