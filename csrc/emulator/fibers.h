// A GPU team (core/team.h) on the host, for the tests.
//
// Each member is a fiber that runs alone from one barrier to the next. That is the worst schedule
// that a GPU may choose: where a barrier is missing, a member reads what another has not written
// yet, or has already overwritten. The order of the members is reversed on request, so that a race
// shows whichever member should have been first.
#pragma once

#include <functional>

#include "core/team.h"

namespace tle {

class Fibers;

struct FiberTeam {
  int rank, size;
  Fibers* fibers;

  Range share(int first, int last) const { return {first + rank, last, size}; }
  bool leader() const { return rank == 0; }
  void sync() const;

  template <class S>
  S largest(S value) const {
    return S(largest_double(value));
  }
  double largest_double(double value) const;
};

// cuda/warp.h's WholeWarp. A shuffle stops every member, so unlike a GPU's it is also a barrier.
struct FiberWarp {
  static constexpr int kMostBytes = 256;
  int rank;
  Fibers* fibers;

  explicit FiberWarp(FiberTeam whole) : rank(whole.rank), fibers(whole.fibers) {}

  void expect(bool condition) const;
  void sync() const { FiberTeam{rank, 32, fibers}.sync(); }
  unsigned ballot(bool condition) const;

  template <int N, class V>
  V from(int member, V value) const {
    static_assert(sizeof(V) <= kMostBytes);
    expect(0 <= member && member < N);
    shuffle(rank / N * N + member % N, &value, sizeof(V));
    return value;
  }
  template <class V>
  V across(int distance, V value) const {
    return from<32>(rank ^ distance, value);
  }
  void shuffle(int source, void* value, int bytes) const;
};

// Runs body in every member of a team. Throws if the members meet different barriers or shuffles.
//
// To show that the tests would notice a missing barrier, TORCH_LINALG_EXT_SKIP_BARRIER=k makes
// every member ignore the k-th that it meets.
void run_team(int size, bool reversed, const std::function<void(FiberTeam)>& body);

}  // namespace tle
