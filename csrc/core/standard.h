// What the kernels use of the standard library. NVRTC has none, so there these few names stand in.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string_view>
#include <type_traits>
#else

// clang-format off
using int8_t = signed char;  using uint8_t = unsigned char;
using int16_t = short;       using uint16_t = unsigned short;
using int32_t = int;         using uint32_t = unsigned;
using int64_t = long long;   using uint64_t = unsigned long long;

namespace std {

using ::fabs;
using ::sqrt;
using nullptr_t = decltype(nullptr);

template <class T, T kValue>
struct integral_constant {
  static constexpr T value = kValue;
  constexpr operator T() const { return kValue; }
};

template <class A, class B> inline constexpr bool is_same_v = false;
template <class A> inline constexpr bool is_same_v<A, A> = true;
template <class T, class... Among> inline constexpr bool is_among = (is_same_v<const T, const Among> || ...);
template <class T> inline constexpr bool is_null_pointer_v = is_among<T, nullptr_t>;
template <class T> inline constexpr bool is_floating_point_v = is_among<T, float, double>;
template <class T> inline constexpr bool is_integral_v = is_among<T, bool, char, long, unsigned long,
    int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;
template <class T> inline constexpr bool is_arithmetic_v = is_floating_point_v<T> || is_integral_v<T>;

template <bool, class Yes, class No> struct conditional { using type = Yes; };
template <class Yes, class No> struct conditional<false, Yes, No> { using type = No; };
template <bool kIf, class Yes, class No> using conditional_t = typename conditional<kIf, Yes, No>::type;
template <bool, class T> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool kIf, class T = void> using enable_if_t = typename enable_if<kIf, T>::type;
template <class T> using make_unsigned_t = conditional_t<sizeof(T) <= 2,
    conditional_t<sizeof(T) == 1, uint8_t, uint16_t>, conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class T> struct numeric_limits;
template <> struct numeric_limits<int32_t> { static constexpr int32_t max() { return ~0u >> 1; } };
template <> struct numeric_limits<int64_t> { static constexpr int64_t max() { return ~0ull >> 1; } };
// clang-format on

template <>
struct numeric_limits<float> {
  static constexpr int digits = 24, max_exponent = 128;
  static constexpr float epsilon() { return 0x1p-23f; }
  static constexpr float min() { return 0x1p-126f; }
  static constexpr float max() { return 0x1.fffffep127f; }
  static constexpr float infinity() { return __builtin_bit_cast(float, 0x7f800000); }
  static constexpr float quiet_NaN() { return __builtin_bit_cast(float, 0x7fc00000); }
};

template <>
struct numeric_limits<double> {
  static constexpr int digits = 53, max_exponent = 1024;
  static constexpr double epsilon() { return 0x1p-52; }
  static constexpr double min() { return 0x1p-1022; }
  static constexpr double max() { return 0x1.fffffffffffffp1023; }
  static constexpr double infinity() { return __builtin_bit_cast(double, 0x7ffull << 52); }
  static constexpr double quiet_NaN() { return __builtin_bit_cast(double, 0xfffull << 51); }
};

class string_view {
 public:
  static constexpr size_t npos = ~size_t(0);

  constexpr string_view(const char* data, size_t size) : data_(data), size_(size) {}
  constexpr string_view(const char* text) : data_(text), size_(0) {
    while (text[size_]) ++size_;
  }

  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr char front() const { return data_[0]; }
  constexpr char operator[](size_t i) const { return data_[i]; }
  constexpr string_view substr(size_t first, size_t most = npos) const {
    return {data_ + first, most < size_ - first ? most : size_ - first};
  }
  constexpr size_t find(char wanted) const {
    for (size_t i = 0; i < size_; ++i) {
      if (data_[i] == wanted) return i;
    }
    return npos;
  }
  constexpr bool operator==(string_view other) const {
    if (size_ != other.size_) return false;
    for (size_t i = 0; i < size_; ++i) {
      if (data_[i] != other[i]) return false;
    }
    return true;
  }

 private:
  const char* data_;
  size_t size_;
};

}  // namespace std
#endif
