// A float, rounded to the nearest value of a 16-bit format, ties to even.
#pragma once

#include "core/scalar.h"

namespace tle {

TLE_OP float rounded_to_bfloat(float x) {
  const uint32_t bits = reinterpret<uint32_t>(x);
  return x != x ? x : reinterpret<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u);
}

// Adding 2^13 times the leading bit pushes out the 13 bits that a half lacks.
TLE_OP float rounded_to_half(float x) {
  const float size = abs(x);
  const float shift = reinterpret<float>(to_bits(max(size, 0x1p-14f)) & 0x7f800000) * 0x1p13f;
  return flip_sign(size >= 65520.0f ? Limits<float>::infinity : (size + shift) - shift, x);
}

}  // namespace tle
