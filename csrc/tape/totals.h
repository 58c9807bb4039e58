// The outputs that are sums over all items. The batch is cut into blocks by its size alone, and
// their terms are added in order, so a sum has the same bits for any number of threads.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "tape/tape.h"

namespace tle::tape {

union Total {
  double real;
  uint64_t whole;
};

// One block's terms. It adds them at once if all earlier blocks are in, and else keeps them.
struct Terms {
  bool direct = false;
  std::vector<std::pair<Total*, double>> reals;
  std::vector<std::pair<Total*, uint64_t>> wholes;

  TLE_OP void add(Total* total, double x) {
    direct ? void(total->real += x) : reals.push_back({total, x});
  }
  TLE_OP void add(Total* total, uint64_t x) {
    direct ? void(total->whole += x) : wholes.push_back({total, x});
  }
};

class Totals {
 public:
  explicit Totals(const Job& job) : job_(job), totals_(job.tape.buffers.size()) {
    for (size_t i = 0; i < totals_.size(); ++i) {
      const Buffer& buffer = job.tape.buffers[i];
      if (!job.tape.is_output(i) || !buffer.shared) continue;
      totals_[i].resize(buffer.words);
      any_ = true;
    }
  }

  Total* of(int buffer) { return totals_[buffer].data(); }

  // It waits rather than let the terms of many blocks pile up behind a slow one.
  Terms begin(int64_t block) const {
    while (any_ && block - added_ > kMostAhead && !abandoned_) std::this_thread::yield();
    return {added_ == block, {}, {}};
  }

  void end(int64_t block, Terms terms) {
    if (!any_) return;
    const std::lock_guard lock(mutex_);
    waiting_[block] = std::move(terms);
    for (auto next = waiting_.begin(); next != waiting_.end() && next->first == added_; ++added_) {
      for (const auto& [total, x] : next->second.reals) total->real += x;
      for (const auto& [total, x] : next->second.wholes) total->whole += x;
      next = waiting_.erase(next);
    }
  }

  // A block will never end, so none may wait for it.
  void abandon() { abandoned_ = true; }

  void store() const {
    for (size_t i = 0; i < totals_.size(); ++i) {
      if (totals_[i].empty()) continue;
      with_type(job_.tape.buffers[i].type, [&](auto element) {
        using E = decltype(element);
        E* target = static_cast<E*>(job_.tensors[i].strided.data);
        for (const Total total : totals_[i])
          *target++ = std::is_floating_point_v<E> ? E(total.real) : E(total.whole);
      });
    }
  }

 private:
  static constexpr int64_t kMostAhead = 256;

  const Job& job_;
  std::vector<std::vector<Total>> totals_;
  bool any_ = false;
  std::mutex mutex_;
  std::map<int64_t, Terms> waiting_;
  std::atomic<int64_t> added_ = 0;
  std::atomic<bool> abandoned_ = false;
};

}  // namespace tle::tape
