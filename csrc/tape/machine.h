// The state of one thread that runs a tape, on a tile of items at a time.
#pragma once

#include "cpu/pack.h"
#include "tape/totals.h"

namespace tle::tape {

using Truths = uint64_t;  // a bit for each item of a tile
using Longs = Register<int64_t>::Type;
using Words = Register<uint64_t>::Type;

template <class S>
TLE_OP Truths bits_of(PackMask<S> mask) {
#if defined(__AVX512F__)
  return mask.flags;
#elif defined(__AVX2__)
  return sizeof(S) == 4 ? _mm256_movemask_ps(Floats(mask.flags))
                        : _mm256_movemask_pd(Doubles(mask.flags));
#else
  Truths bits = 0;
  for (int lane = 0; lane < kLanes<S>; ++lane) bits |= Truths(mask.flags[lane] & 1) << lane;
  return bits;
#endif
}

// Of the lowest bits.
template <class S>
TLE_OP PackMask<S> mask_of(Truths bits) {
  using Flags = typename PackMask<S>::Flags;
#if defined(__AVX512F__)
  return {Flags(bits)};
#else
  Flags own;
  for (int lane = 0; lane < kLanes<S>; ++lane) own[lane] = 1 << lane;
  return {simd::opaque(Flags((own & typename LaneTraits<S>::Bits(bits & 0xffff)) == own))};
#endif
}

// A comparison of integers gives all ones, which as a double is NaN, or zero.
template <class Compared>
TLE_OP PackMask<double> truth_of(Compared compared) {
  return Pack<double>(Doubles(compared)) != Pack<double>(0);
}

// Where a buffer's words lie for the current tile. Strides count words.
struct View {
  void* data;
  int64_t words, word_stride, item_stride;
  Type type;
  bool is_total;  // then `data` holds Totals
};

// A register is `Planes` packs, so that the cost of decoding an instruction is spread over those.
template <int Planes>
struct Machine {
  static constexpr int kItems = Planes * kLanes<float>;
  template <class S>
  static constexpr int kPacks = kItems / kLanes<S>;

  Pack<float>* registers;
  Pack<float>* workspace;
  const Site* sites;
  const View* views;
  Terms* terms;
  const std::atomic<bool>* stop;
  int count;  // of the tile's items that exist; the lanes after them repeat the last

  template <class E>
  TLE_OP E* at(int32_t index) const {
    return reinterpret_cast<E*>(registers + size_t(uint32_t(index)) * Planes);
  }
  Truths existing() const { return ~Truths(0) >> (64 - count); }
};

}  // namespace tle::tape
