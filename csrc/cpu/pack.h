// The SIMD lane type: one register that holds the same entry of several matrices. Its width follows
// the instruction set that the file is compiled for. core/scalar.h defines the vocabulary.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <utility>

#include "core/scalar.h"

namespace tle {

#if defined(__AVX512F__)
inline constexpr int kPackBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kPackBytes = 32;
#else
inline constexpr int kPackBytes = 16;
#endif

template <class S>
inline constexpr int kLanes = kPackBytes / sizeof(S);

template <class S>
struct Register {
  typedef S Type __attribute__((vector_size(kPackBytes)));
};
using Floats = Register<float>::Type;
using Doubles = Register<double>::Type;

// What the compiler's vector extensions cannot say, or say badly.
namespace simd {
// clang-format off
// Hides from the optimizer where a value came from.
#if defined(__x86_64__)
template <class V> TLE_OP V opaque(V x) { asm("" : "+v"(x)); return x; }
#else
template <class V> TLE_OP V opaque(V x) { asm("" : "+w"(x)); return x; }
#endif

#if defined(__AVX512F__)
template <class S> using Flags = std::conditional_t<sizeof(S) == 4, __mmask16, __mmask8>;
TLE_OP __mmask16 less(Floats x, Floats y) { return _mm512_cmp_ps_mask(x, y, _CMP_LT_OQ); }
TLE_OP __mmask8 less(Doubles x, Doubles y) { return _mm512_cmp_pd_mask(x, y, _CMP_LT_OQ); }
TLE_OP __mmask16 at_most(Floats x, Floats y) { return _mm512_cmp_ps_mask(x, y, _CMP_LE_OQ); }
TLE_OP __mmask8 at_most(Doubles x, Doubles y) { return _mm512_cmp_pd_mask(x, y, _CMP_LE_OQ); }
TLE_OP __mmask16 equal(Floats x, Floats y) { return _mm512_cmp_ps_mask(x, y, _CMP_EQ_OQ); }
TLE_OP __mmask8 equal(Doubles x, Doubles y) { return _mm512_cmp_pd_mask(x, y, _CMP_EQ_OQ); }
TLE_OP Floats blend(__mmask16 m, Floats yes, Floats no) { return _mm512_mask_blend_ps(m, no, yes); }
TLE_OP Doubles blend(__mmask8 m, Doubles yes, Doubles no) { return _mm512_mask_blend_pd(m, no, yes); }
template <class F> TLE_OP bool any(F flags) { return flags != 0; }
#define TLE_X86(name) _mm512_##name
#else
template <class S> using Flags = typename Register<typename LaneTraits<S>::Bits>::Type;
// GCC 12 crashes on SSE2 if it can see that a mask of doubles is the result of a comparison.
template <class V> TLE_OP auto less(V x, V y) { return opaque(x < y); }
template <class V> TLE_OP auto at_most(V x, V y) { return opaque(x <= y); }
template <class V> TLE_OP auto equal(V x, V y) { return opaque(x == y); }
#if defined(__AVX2__)
TLE_OP Floats blend(Flags<float> m, Floats yes, Floats no) { return _mm256_blendv_ps(no, yes, Floats(m)); }
TLE_OP Doubles blend(Flags<double> m, Doubles yes, Doubles no) { return _mm256_blendv_pd(no, yes, Doubles(m)); }
#define TLE_X86(name) _mm256_##name
#else
template <class F, class V> TLE_OP V blend(F m, V yes, V no) { return V((m & F(yes)) | (~m & F(no))); }
#if defined(__x86_64__)
#define TLE_X86(name) _mm_##name
#endif
#endif
#if defined(__x86_64__)
template <class F> TLE_OP bool any(F flags) { return TLE_X86(movemask_ps)(Floats(flags)) != 0; }
#else
template <class F> TLE_OP bool any(F flags) { return vmaxvq_u32(uint32x4_t(flags)) != 0; }
#endif
#endif

#if defined(__x86_64__)
TLE_OP Floats sqrt(Floats x) { return TLE_X86(sqrt_ps)(x); }
TLE_OP Doubles sqrt(Doubles x) { return TLE_X86(sqrt_pd)(x); }
TLE_OP Floats max(Floats x, Floats y) { return TLE_X86(max_ps)(x, y); }
TLE_OP Doubles max(Doubles x, Doubles y) { return TLE_X86(max_pd)(x, y); }
TLE_OP Floats min(Floats x, Floats y) { return TLE_X86(min_ps)(x, y); }
TLE_OP Doubles min(Doubles x, Doubles y) { return TLE_X86(min_pd)(x, y); }
#undef TLE_X86
#else
TLE_OP Floats sqrt(Floats x) { return vsqrtq_f32(x); }
TLE_OP Doubles sqrt(Doubles x) { return vsqrtq_f64(x); }
template <class V> TLE_OP V max(V x, V y) { return x > y ? x : y; }
template <class V> TLE_OP V min(V x, V y) { return x < y ? x : y; }
#endif
// clang-format on
}  // namespace simd

template <class S>
struct PackMask {
  using Flags = simd::Flags<S>;
  Flags flags;

  friend TLE_OP PackMask operator&&(PackMask x, PackMask y) { return {Flags(x.flags & y.flags)}; }
  friend TLE_OP PackMask operator||(PackMask x, PackMask y) { return {Flags(x.flags | y.flags)}; }
  friend TLE_OP PackMask operator!(PackMask x) { return {Flags(~x.flags)}; }
  friend TLE_OP bool any(PackMask x) { return simd::any(x.flags); }
};

template <class S>
struct Pack {
  using V = typename Register<S>::Type;
  using Bits = typename Register<typename LaneTraits<S>::Bits>::Type;
  using M = PackMask<S>;
  V v;

  Pack() = default;
  TLE_OP Pack(V lanes) : v(lanes) {}
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  TLE_OP Pack(Number x) : v(S(x) - V{}) {}

  friend TLE_OP Pack operator-(Pack x) { return -x.v; }
  friend TLE_OP Pack operator+(Pack x, Pack y) { return x.v + y.v; }
  friend TLE_OP Pack operator-(Pack x, Pack y) { return x.v - y.v; }
  friend TLE_OP Pack operator*(Pack x, Pack y) { return x.v * y.v; }
  friend TLE_OP Pack operator/(Pack x, Pack y) { return x.v / y.v; }

  friend TLE_OP M operator<(Pack x, Pack y) { return {simd::less(x.v, y.v)}; }
  friend TLE_OP M operator<=(Pack x, Pack y) { return {simd::at_most(x.v, y.v)}; }
  friend TLE_OP M operator==(Pack x, Pack y) { return {simd::equal(x.v, y.v)}; }
  friend TLE_OP M operator>(Pack x, Pack y) { return y < x; }
  friend TLE_OP M operator>=(Pack x, Pack y) { return y <= x; }
  friend TLE_OP M operator!=(Pack x, Pack y) { return !(x == y); }

  friend TLE_OP Pack select(M m, Pack yes, Pack no) { return simd::blend(m.flags, yes.v, no.v); }
  friend TLE_OP Pack abs(Pack x) { return V(Bits(x.v) & ~to_bits(S(-0.0))); }
  friend TLE_OP Pack sqrt(Pack x) { return simd::sqrt(x.v); }
  friend TLE_OP Pack max(Pack x, Pack y) { return simd::max(x.v, y.v); }
  friend TLE_OP Pack min(Pack x, Pack y) { return simd::min(x.v, y.v); }
  friend TLE_OP Pack rounded_product(Pack x, Pack y) { return simd::opaque(x.v * y.v); }
};

template <class S>
struct LaneTraits<Pack<S>> {
  using Scalar = S;
  using Mask = PackMask<S>;
};

template <class S>
TLE_OP typename Pack<S>::Bits to_bits(Pack<S> x) {
  return typename Pack<S>::Bits(x.v);
}

// The pack whose lane i is lane Source::of(i) of x and y laid end to end.
template <class Source, class S, int... I>
TLE_OP Pack<S> shuffle(Pack<S> x, Pack<S> y, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x.v, y.v, Source::of(I)...);
#else
  return __builtin_shuffle(x.v, y.v, typename Pack<S>::Bits{Source::of(I)...});
#endif
}

template <class Source, class S>
TLE_OP Pack<S> shuffle(Pack<S> x, Pack<S> y) {
  return shuffle<Source>(x, y, std::make_integer_sequence<int, kLanes<S>>());
}

template <int Distance>
struct Butterfly {
  static constexpr int of(int lane) { return lane ^ Distance; }
};

template <class S, int Distance = kLanes<S> / 2>
TLE_OP S lane_max(Pack<S> x) {
  if constexpr (Distance == 0) {
    return x.v[0];
  } else {
    return lane_max<S, Distance / 2>(max(x, shuffle<Butterfly<Distance>>(x, x)));
  }
}

}  // namespace tle
