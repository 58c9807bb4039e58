#include "emulator/fibers.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "emulator/fiber.h"

namespace tle {

class Fibers {
 public:
  void run(int size, bool reversed, const std::function<void(FiberTeam)>& body) {
    size_ = size;
    body_ = &body;
    broken_ = false;
    const char* skipped = std::getenv("TORCH_LINALG_EXT_SKIP_BARRIER");
    skipped_ = skipped ? std::atoi(skipped) : 0;
    for (int rank = 0; rank < size; ++rank) {
      members_[rank].barriers = members_[rank].shuffles = 0;
      members_[rank].done = false;
    }
    do {
      for (int turn = 0; turn < size; ++turn) {
        current_ = reversed ? size - 1 - turn : turn;
        members_[current_].fiber.resume(member_main);
      }
      // Without the skipped barrier the members may read different values, and so part ways.
      const bool together = std::all_of(members_, members_ + size, [&](const Member& member) {
        return member.done == members_[0].done && member.shuffles == members_[0].shuffles;
      });
      if (!together || broken_) {
        for (Member& member : members_) member.fiber.restart();
        throw std::runtime_error(together
                                     ? "torch_linalg_ext: an index lies outside its team"
                                     : "torch_linalg_ext: a team's members met different barriers");
      }
    } while (!members_[0].done);
  }

  void expect(bool condition) { broken_ = broken_ || !condition; }

  void barrier() {
    if (++members_[current_].barriers != skipped_) yield();
  }

  // Waits until every member has offered a value, and returns them. They alternate between two
  // tables, so that no member overwrites what another has yet to read.
  const auto& exchange(const void* value, int bytes) {
    auto& table = offers_[members_[current_].shuffles++ % 2];
    std::memcpy(table[current_], value, bytes);
    yield();
    return table;
  }

  double largest(double value) {
    const auto& table = exchange(&value, sizeof value);
    for (int rank = 0; rank < size_; ++rank) value = max_or_nan(value, table[rank][0]);
    return value;
  }

  static Fibers& of_this_thread() {
    static thread_local const auto fibers = std::make_unique<Fibers>();
    return *fibers;
  }

 private:
  struct Member {
    Fiber fiber;
    bool done = false;
    int barriers = 0, shuffles = 0;
  };

  static void member_main() {
    Fibers& self = of_this_thread();
    for (;;) {
      (*self.body_)(FiberTeam{self.current_, self.size_, &self});
      self.members_[self.current_].done = true;
      self.yield();
    }
  }

  void yield() { members_[current_].fiber.yield(); }

  Member members_[32];
  double offers_[2][32][FiberWarp::kMostBytes / sizeof(double)];
  bool broken_ = false;
  const std::function<void(FiberTeam)>* body_ = nullptr;
  int size_ = 0, current_ = 0, skipped_ = 0;
};

void FiberTeam::sync() const { fibers->barrier(); }

double FiberTeam::largest_double(double value) const { return fibers->largest(value); }

void FiberWarp::expect(bool condition) const { fibers->expect(condition); }

unsigned FiberWarp::ballot(bool condition) const {
  const double vote = condition;
  const auto& votes = fibers->exchange(&vote, sizeof vote);
  unsigned bits = 0;
  for (int member = 0; member < 32; ++member) bits |= unsigned(votes[member][0]) << member;
  return bits;
}

void FiberWarp::shuffle(int source, void* value, int bytes) const {
  std::memcpy(value, fibers->exchange(value, bytes)[source & 31], bytes);
}

void run_team(int size, bool reversed, const std::function<void(FiberTeam)>& body) {
  Fibers::of_this_thread().run(size, reversed, body);
}

}  // namespace tle
