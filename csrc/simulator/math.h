// NVRTC's mathematical functions and intrinsics, from the host's C library.
#pragma once

// Each has an overload for float, which also goes by its name with an f.
#define TLE_UNARY(name)                                         \
  inline double name(double x) { return __builtin_##name(x); }  \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline float name##f(float x) { return __builtin_##name##f(x); }
#define TLE_BINARY(name, Second)                                                    \
  inline double name(double x, Second(double) y) { return __builtin_##name(x, y); } \
  inline float name(float x, Second(float) y) { return __builtin_##name##f(x, y); } \
  inline float name##f(float x, Second(float) y) { return __builtin_##name##f(x, y); }
#define TLE_SAME(S) S
#define TLE_INT(S) int
#define TLE_FOR_REAL(S)                                       \
  inline bool isnan(S x) { return __builtin_isnan(x); }       \
  inline bool isinf(S x) { return __builtin_isinf(x); }       \
  inline bool isfinite(S x) { return __builtin_isfinite(x); } \
  inline bool signbit(S x) { return __builtin_signbit(x); }   \
  inline S abs(S x) { return fabs(x); }                       \
  inline S min(S x, S y) { return fmin(x, y); }               \
  inline S max(S x, S y) { return fmax(x, y); }               \
  inline S rsqrt(S x) { return 1 / sqrt(x); }
#define TLE_FOR_INTEGER(I)                         \
  inline I min(I x, I y) { return x < y ? x : y; } \
  inline I max(I x, I y) { return x > y ? x : y; }
// The compiler is told not to contract, so every operation rounds.
#define TLE_ROUNDED(name, op)                                      \
  inline float __f##name##_rn(float x, float y) { return x op y; } \
  inline double __d##name##_rn(double x, double y) { return x op y; }
#define TLE_CAST(name, From, To) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }

// clang-format off
TLE_UNARY(fabs) TLE_UNARY(sqrt) TLE_UNARY(cbrt) TLE_UNARY(exp) TLE_UNARY(exp2) TLE_UNARY(expm1)
TLE_UNARY(log) TLE_UNARY(log2) TLE_UNARY(log10) TLE_UNARY(log1p) TLE_UNARY(erf) TLE_UNARY(erfc)
TLE_UNARY(sin) TLE_UNARY(cos) TLE_UNARY(tan) TLE_UNARY(asin) TLE_UNARY(acos) TLE_UNARY(atan)
TLE_UNARY(sinh) TLE_UNARY(cosh) TLE_UNARY(tanh) TLE_UNARY(asinh) TLE_UNARY(acosh) TLE_UNARY(atanh)
TLE_UNARY(lgamma) TLE_UNARY(tgamma) TLE_UNARY(floor) TLE_UNARY(ceil) TLE_UNARY(trunc)
TLE_UNARY(round) TLE_UNARY(rint) TLE_UNARY(nearbyint)
TLE_BINARY(pow, TLE_SAME) TLE_BINARY(atan2, TLE_SAME) TLE_BINARY(hypot, TLE_SAME)
TLE_BINARY(fmod, TLE_SAME) TLE_BINARY(remainder, TLE_SAME) TLE_BINARY(copysign, TLE_SAME)
TLE_BINARY(fmin, TLE_SAME) TLE_BINARY(fmax, TLE_SAME) TLE_BINARY(nextafter, TLE_SAME)
TLE_BINARY(ldexp, TLE_INT) TLE_BINARY(scalbn, TLE_INT)
TLE_FOR_REAL(float) TLE_FOR_REAL(double)
TLE_FOR_INTEGER(int) TLE_FOR_INTEGER(unsigned) TLE_FOR_INTEGER(long long) TLE_FOR_INTEGER(unsigned long long)
TLE_ROUNDED(add, +) TLE_ROUNDED(sub, -) TLE_ROUNDED(mul, *) TLE_ROUNDED(div, /)
TLE_CAST(__float_as_int, float, int) TLE_CAST(__int_as_float, int, float)
TLE_CAST(__float_as_uint, float, unsigned) TLE_CAST(__uint_as_float, unsigned, float)
TLE_CAST(__double_as_longlong, double, long long) TLE_CAST(__longlong_as_double, long long, double)

inline float rsqrtf(float x) { return rsqrt(x); }
inline float __fsqrt_rn(float x) { return sqrt(x); }
inline double __dsqrt_rn(double x) { return sqrt(x); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fmaf(float x, float y, float z) { return fma(x, y, z); }
inline float __fmaf_rn(float x, float y, float z) { return fma(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline int abs(int x) { return __builtin_abs(x); }
inline long long abs(long long x) { return __builtin_llabs(x); }
inline long long llabs(long long x) { return __builtin_llabs(x); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
template <class V> V __ldg(const V* address) { return *address; }
// clang-format on
