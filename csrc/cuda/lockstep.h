// The teams (core/team.h) whose members keep a row or a column in registers.
//
// A Lockstep team has a size that is known at compile time, and no dimension of its problem is
// larger. The teams of a warp meet every barrier and shuffle together, as the lanes of a CPU's pack
// take every branch together. So a loop that depends on the data asks `anywhere`, and does nothing
// to a matrix that has finished. The emulator checks both rules.
#pragma once

#include "algorithms/registers.h"

namespace tle {

inline constexpr int kWarp = 32;

// A member's share of a loop that is no longer than its team.
struct AtMostOne {
  int index;
  bool present;

  TLE_OP AtMostOne begin() const { return *this; }
  TLE_OP bool end() const { return false; }
  TLE_OP int operator*() const { return index; }
  TLE_OP void operator++() { present = false; }
  TLE_OP bool operator!=(bool) const { return present; }
};

template <class Warp, int N>
struct Lockstep {
  static constexpr int size = N;
  Warp warp;
  int rank = warp.rank & (N - 1);

  TLE_FN AtMostOne share(int first, int last) const {
    warp.expect(last - first <= N);
    return {first + rank, first + rank < last};
  }
  TLE_FN bool leader() const { return rank == 0; }
  TLE_FN void sync() const { warp.sync(); }

  // The number or Line that another member passes to the same call. This is no barrier.
  template <class V>
  TLE_FN V from(int member, V value) const {
    return warp.template from<N>(member, value);
  }

  // All the members' values, combined by a commutative and associative function.
  template <class V, class Combine>
  TLE_FN V reduce(V value, Combine combine) const {
    TLE_UNROLL for (int distance = N / 2; distance > 0; distance /= 2) {
      value = combine(value, warp.across(distance, value));
    }
    return value;
  }

  template <class R>
  TLE_FN R largest(R value) const {
    return reduce(value, [](R x, R y) { return max_or_nan(x, y); });
  }

  // This team's part of a ballot of the warp.
  TLE_FN unsigned own_bits(unsigned ballot) const {
    return ballot >> (warp.rank - rank) & ~0u >> (kWarp - N);
  }

  // Whether the condition holds for a member of this team, or of any team of the warp.
  TLE_FN bool in_team(bool condition) const { return own_bits(warp.ballot(condition)) != 0; }
  TLE_FN bool anywhere(bool condition) const { return warp.ballot(condition) != 0; }
};

template <class Warp, int N>
inline constexpr bool in_registers<Lockstep<Warp, N>> = true;

template <class Warp, int N>
TLE_FN bool anywhere(Lockstep<Warp, N> team, bool condition) {
  return team.anywhere(condition);
}

// A row or a column, padded with zeros. It stays in registers while every index is a constant.
template <class T, int N>
struct Line {
  T entries[N];

  TLE_OP T& operator[](int i) { return entries[i]; }

  // Row i of a, which need not have one.
  static TLE_FN Line row_of(Matrix<T> a, int i) {
    const int length = i < a.rows ? a.cols : 0;
    Line line;
    TLE_UNROLL for (int j = 0; j < N; ++j) line[j] = j < length ? a(i, j) : zero<T>();
    return line;
  }

  static TLE_FN Line unit(int i) {
    Line line;
    TLE_UNROLL for (int j = 0; j < N; ++j) line[j] = j == i ? one<T>() : zero<T>();
    return line;
  }

  TLE_FN void store_as_row(Matrix<T> a, int i) const {
    const int length = i < a.rows ? a.cols : 0;
    TLE_UNROLL for (int j = 0; j < N; ++j) {
      if (j < length) a(i, j) = entries[j];
    }
  }
};

}  // namespace tle
