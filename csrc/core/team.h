// Who works on one matrix.
//
// Every algorithm takes a team. On the CPU, and for the smallest matrices on a GPU, the team is
// Solo and costs nothing. Otherwise it is a group of GPU threads that share the workspace
// (cuda/warp.h), or its emulation on the host (emulator/fibers.h). The rules:
//
// - `for (int i : team.share(first, last))` divides a loop among the members.
// - Everything else runs in every member, so all hold the same scalars and take the same branches.
//   Only `team.leader()` may write there.
// - `team.sync()` separates a write from other members' accesses, before it and after it.
// - A function that takes a team and writes to the workspace ends with a barrier.
#pragma once

#include "core/matrix.h"

namespace tle {

struct Range {
  int first, last, step;

  struct Iterator {
    int value, step;
    TLE_OP int operator*() const { return value; }
    TLE_OP void operator++() { value += step; }
    TLE_OP bool operator!=(int last) const { return value < last; }
  };
  TLE_OP Iterator begin() const { return {first, step}; }
  TLE_OP int end() const { return last; }
};

struct Solo {
  TLE_OP Range share(int first, int last) const { return {first, last, 1}; }
  TLE_OP bool leader() const { return true; }
  TLE_OP void sync() const {}
  // The largest of the members' values, by max_or_nan.
  template <class R>
  TLE_OP R largest(R value) const {
    return value;
  }
};

template <class Team>
inline constexpr bool is_solo = std::is_same_v<Team, Solo>;

// Whether to take a branch with a barrier in it, which must do nothing where the mask is false.
template <class Team, class M>
TLE_OP bool anywhere(Team, M mask) {
  return any(mask);
}

template <int N>
using Width = std::integral_constant<int, N>;

// Shares out [0, count) as calls of body(first, Width<w>). A solo team takes several indices at a
// time, which gives it independent sums to overlap and reuses what it loads.
template <class T, class Team, class Body>
TLE_FN void share_in_blocks(Team team, int count, Body body) {
  constexpr int width = 4 / words_in<T>;
  int done = 0;
  if constexpr (is_solo<Team>) {
    TLE_UNROLL for (; done + width <= count; done += width) body(done, Width<width>());
  }
  TLE_UNROLL for (int i : team.share(done, count)) body(i, Width<1>());
}

// Sets every entry of a to entry(i, j), which may read row i of a but no other row.
template <class Team, class T, class Entry>
TLE_FN void assign(Team team, Matrix<T> a, Entry entry) {
  TLE_UNROLL for (int i : team.share(0, a.rows)) {
    TLE_UNROLL for (int j = 0; j < a.cols; ++j) a(i, j) = entry(i, j);
  }
  team.sync();
}

template <class Team, class T>
TLE_FN void set_identity(Team team, Matrix<T> a) {
  assign(team, a, [](int i, int j) { return i == j ? one<T>() : zero<T>(); });
}

}  // namespace tle
