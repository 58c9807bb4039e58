// Moves matrices between a tensor, where each is in one place, and packs, where each is in one
// lane.
#pragma once

#include "core/launch.h"
#include "cpu/pack.h"

namespace tle {

template <class S>
class Transfer {
 public:
  Transfer() = default;  // stores nothing
  Transfer(const Operand& operand, const Strided& tensor, const Batch& batch);

  // Both act on `count` matrices from `first`. Spare lanes repeat the last matrix, so that they
  // never take longer to converge than the real ones.
  void load(Pack<S>* workspace, int64_t first, int count) const {
    if (!data_) {
      load_integers_or_zeros(workspace, first, count);
    } else if (load_dense_ && count == W) {
      load_dense_(data_ + first * run_, words_.data(), workspace);
    } else {
      load_strided(workspace, first, count);
    }
    if (tensor_->conjugate) conjugate(workspace);
  }
  void store(const Pack<S>* workspace, int64_t first, int count) const {
    if (integers_) {
      store_integers(workspace, first, count);
    } else if (store_dense_ && count == W) {
      store_dense_(data_ + first * run_, words_.data(), workspace, zero_);
    } else if (data_) {
      store_strided(workspace, first, count);
    }
  }

  // Otherwise a store turns -0 into +0: the sign of a kernel's zero is the one thing that other
  // lanes can change.
  void keep_signs_of_zeros() { zero_ = S(-0.0); }

  // Overwrites the operand with NaN in some lanes.
  void poison(Pack<S>* workspace, PackMask<S> failed) const;

 private:
  static constexpr int W = kLanes<S>;

  // One real number of the operand.
  struct Word {
    int64_t memory;
    int slot;
  };

  template <int N>
  static void load_dense(const S* source, const Word* words, Pack<S>* workspace);
  template <int N>
  static void store_dense(S* target, const Word* words, const Pack<S>* workspace, S zero);
  template <int... N>
  void choose_dense(std::integer_sequence<int, N...>);

  void load_strided(Pack<S>* workspace, int64_t first, int count) const;
  void store_strided(const Pack<S>* workspace, int64_t first, int count) const;
  void load_integers_or_zeros(Pack<S>* workspace, int64_t first, int count) const;
  void store_integers(const Pack<S>* workspace, int64_t first, int count) const;
  void conjugate(Pack<S>* workspace) const;
  void locate(int64_t first, int count, S* (&lanes)[W]) const;
  template <class Move>
  void for_each_tile(Move move) const;

  S* data_ = nullptr;
  int32_t* integers_ = nullptr;  // in the place of data_
  const Strided* tensor_ = nullptr;
  const Batch* batch_ = nullptr;
  std::vector<Word> words_;  // in the order of memory
  int run_ = 0;              // how many of them are adjacent there at a time
  void (*load_dense_)(const S*, const Word*, Pack<S>*) = nullptr;
  void (*store_dense_)(S*, const Word*, const Pack<S>*, S) = nullptr;
  S zero_ = 0;  // which a store adds
};

}  // namespace tle
