#include "cpu/transfer.h"

#include <algorithm>

namespace tle {
namespace {

// W matrices of N numbers fill N packs. Riffling that array like a deck of cards doubles every
// position modulo N W - 1, so log2(W) riffles take number e of matrix l from l N + e to e W + l.

template <int W, int X, int Y>
struct Riffle {  // interleaves half X of one pack with half Y of another
  static constexpr int of(int lane) { return lane / 2 + (lane % 2 ? W + Y * W / 2 : X * W / 2); }
};

template <int W, int X, int Y>
struct Deal {  // the lanes of parity X of one pack, then those of parity Y of another
  static constexpr int of(int lane) { return 2 * lane + (lane < W / 2 ? X : Y); }
};

template <class S, int N, int... J>
TLE_OP void to_lanes(Pack<S> (&x)[N], std::integer_sequence<int, J...>) {
  constexpr int W = kLanes<S>;
#pragma GCC unroll 4
  for (int stage = 1; stage < W; stage *= 2) {
    const Pack<S> y[N] = {shuffle<Riffle<W, J % 2, (J + N) % 2>>(x[J / 2], x[(J + N) / 2])...};
    ((x[J] = y[J]), ...);
  }
}

template <class S, int N, int... J>
TLE_OP void from_lanes(Pack<S> (&x)[N], std::integer_sequence<int, J...>) {
  constexpr int W = kLanes<S>;
#pragma GCC unroll 4
  for (int stage = 1; stage < W; stage *= 2) {
    const Pack<S> y[N] = {
        shuffle<Deal<W, 2 * J / N, (2 * J + 1) / N>>(x[2 * J % N], x[(2 * J + 1) % N])...};
    ((x[J] = y[J]), ...);
  }
}

template <class S>
TLE_OP Pack<S> read(const S* source) {
  typename Pack<S>::V x;
  memcpy(&x, source, sizeof x);
  return x;
}

template <class S>
TLE_OP void write(S* target, Pack<S> x, S zero) {
  const auto value = x.v + zero;
  memcpy(target, &value, sizeof value);
}

// Tiles jump between W matrices, which the hardware does not foresee. The address may be past the
// tensor's end, which a prefetch ignores.
template <class S>
TLE_OP void prefetch(const S* near, int64_t distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(near) + distance * sizeof(S)), 0, 2);
}

// Dense batches of matrices with up to this many numbers are moved a whole pack of them at a time.
constexpr int kMaxDense = 18;

// As many integers as a pack has lanes.
template <class S>
struct Integers {
  typedef int32_t Type __attribute__((vector_size(kLanes<S> * sizeof(int32_t))));
};

}  // namespace

template <class S>
template <int N>
void Transfer<S>::load_dense(const S* source, const Word* words, Pack<S>* workspace) {
  Pack<S> x[N];
#pragma GCC unroll 32
  for (int e = 0; e < N; ++e) x[e] = read(source + e * W);
  to_lanes(x, std::make_integer_sequence<int, N>());
#pragma GCC unroll 32
  for (int e = 0; e < N; ++e) workspace[words[e].slot] = x[e];
}

template <class S>
template <int N>
void Transfer<S>::store_dense(S* target, const Word* words, const Pack<S>* workspace, S zero) {
  Pack<S> x[N];
#pragma GCC unroll 32
  for (int e = 0; e < N; ++e) x[e] = workspace[words[e].slot];
  from_lanes(x, std::make_integer_sequence<int, N>());
#pragma GCC unroll 32
  for (int e = 0; e < N; ++e) write(target + e * W, x[e], zero);
}

template <class S>
template <int... N>
void Transfer<S>::choose_dense(std::integer_sequence<int, N...>) {
  static constexpr decltype(load_dense_) loads[] = {load_dense<N + 1>...};
  static constexpr decltype(store_dense_) stores[] = {store_dense<N + 1>...};
  load_dense_ = loads[words_.size() - 1];
  store_dense_ = stores[words_.size() - 1];
}

template <class S>
Transfer<S>::Transfer(const Operand& operand, const Strided& tensor, const Batch& batch)
    : data_(operand.integer ? nullptr : static_cast<S*>(tensor.data)),
      integers_(operand.integer ? static_cast<int32_t*>(tensor.data) : nullptr),
      tensor_(&tensor),
      batch_(&batch),
      words_(operand.words()) {
  const bool by_columns =
      operand.cols == 1 || (operand.rows > 1 && tensor.row_stride < tensor.col_stride);
  const int outer = by_columns ? operand.cols : operand.rows;
  const int inner = by_columns ? operand.rows : operand.cols;
  Word* word = words_.data();
  for (int o = 0; o < outer; ++o) {
    for (int n = 0; n < inner; ++n) {
      const int i = by_columns ? n : o, j = by_columns ? o : n;
      for (int part = 0; part < operand.parts; ++part) {
        *word++ = {i * tensor.row_stride + j * tensor.col_stride + part, operand.slot(i, j, part)};
      }
    }
  }
  if (tensor.row_major(operand) || tensor.column_major(operand)) {
    run_ = operand.words();
  } else if ((by_columns ? tensor.row_stride : tensor.col_stride) == operand.parts) {
    run_ = inner * operand.parts;
  }
  if (tensor.data && tensor.dense(operand) && run_ > 0 && run_ <= kMaxDense) {
    choose_dense(std::make_integer_sequence<int, kMaxDense>());
  }
}

template <class S>
void Transfer<S>::locate(int64_t first, int count, S* (&lanes)[W]) const {
  const int64_t row_length = tensor_->linear ? batch_->count : batch_->sizes[0];
  int64_t offset = 0, left_in_row = 0;
  for (int lane = 0; lane < count; ++lane, --left_in_row, offset += tensor_->batch_strides[0]) {
    if (left_in_row == 0) {
      offset = tensor_->offset(*batch_, first + lane);
      left_in_row = tensor_->linear ? W : row_length - (first + lane) % row_length;
    }
    lanes[lane] = data_ + offset;
  }
  std::fill(lanes + count, lanes + W, lanes[count - 1]);
}

// Covers each run with groups of W adjacent words; the last group overlaps the one before.
template <class S>
template <class Move>
TLE_OP void Transfer<S>::for_each_tile(Move move) const {
  for (size_t start = 0; start < words_.size(); start += run_) {
    for (int e = 0; e < run_; e += W) move(&words_[start + std::min(e, run_ - W)]);
  }
}

template <class S>
void Transfer<S>::load_strided(Pack<S>* workspace, int64_t first, int count) const {
  S* lanes[W];
  locate(first, count, lanes);
  if (count == 1 || (tensor_->linear && tensor_->batch_strides[0] == 0)) {
    for (const Word& word : words_) workspace[word.slot] = lanes[0][word.memory];
  } else if (run_ >= W) {
    const int64_t next_pack = W * tensor_->batch_strides[0];
    for_each_tile([&](const Word* words) {
      Pack<S> x[W];
#pragma GCC unroll 16
      for (int lane = 0; lane < W; ++lane) {
        x[lane] = read(lanes[lane] + words->memory);
        prefetch(lanes[lane] + words->memory, next_pack);
      }
      to_lanes(x, std::make_integer_sequence<int, W>());
#pragma GCC unroll 16
      for (int e = 0; e < W; ++e) workspace[words[e].slot] = x[e];
    });
  } else {
    for (const Word& word : words_) {
      typename Pack<S>::V x;
#pragma GCC unroll 16
      for (int lane = 0; lane < W; ++lane) x[lane] = lanes[lane][word.memory];
      workspace[word.slot] = x;
    }
  }
}

template <class S>
void Transfer<S>::load_integers_or_zeros(Pack<S>* workspace, int64_t first, int count) const {
  if (load_dense_ && count == W) {
    typename Pack<S>::V numbers[kMaxDense];
    for (int e = 0; e < run_; ++e) {
      typename Integers<S>::Type x;
      memcpy(&x, integers_ + first * run_ + e * W, sizeof x);
      numbers[e] = __builtin_convertvector(x, typename Pack<S>::V);
    }
    return load_dense_(reinterpret_cast<const S*>(numbers), words_.data(), workspace);
  }
  for (const Word& word : words_) workspace[word.slot] = S(0);
  for (int lane = 0; integers_ && lane < W; ++lane) {
    const int32_t* source = integers_ + tensor_->offset(*batch_, first + std::min(lane, count - 1));
    for (const Word& word : words_) workspace[word.slot].v[lane] = S(source[word.memory]);
  }
}

template <class S>
void Transfer<S>::store_integers(const Pack<S>* workspace, int64_t first, int count) const {
  if (store_dense_ && count == W) {
    typename Pack<S>::V numbers[kMaxDense];
    store_dense_(reinterpret_cast<S*>(numbers), words_.data(), workspace, zero_);
    for (int e = 0; e < run_; ++e) {
      const auto x = __builtin_convertvector(numbers[e], typename Integers<S>::Type);
      memcpy(integers_ + first * run_ + e * W, &x, sizeof x);
    }
    return;
  }
  for (int lane = 0; lane < count; ++lane) {
    int32_t* target = integers_ + tensor_->offset(*batch_, first + lane);
    for (const Word& word : words_) target[word.memory] = int32_t(workspace[word.slot].v[lane]);
  }
}

template <class S>
void Transfer<S>::conjugate(Pack<S>* workspace) const {
  for (size_t e = 1; e < words_.size(); e += 2) {
    workspace[words_[e].slot] = -workspace[words_[e].slot];
  }
}

template <class S>
void Transfer<S>::store_strided(const Pack<S>* workspace, int64_t first, int count) const {
  S* lanes[W];
  locate(first, count, lanes);
  if (run_ >= W && count > 1) {
    const int64_t next_pack = W * tensor_->batch_strides[0];
    for_each_tile([&](const Word* words) {
      Pack<S> x[W];
#pragma GCC unroll 16
      for (int e = 0; e < W; ++e) x[e] = workspace[words[e].slot];
      to_lanes(x, std::make_integer_sequence<int, W>());
#pragma GCC unroll 16
      for (int lane = 0; lane < W; ++lane) {
        if (lane < count) write(lanes[lane] + words->memory, x[lane], zero_);
        prefetch(lanes[lane] + words->memory, next_pack);
      }
    });
  } else {
    for (int lane = 0; lane < count; ++lane) {
      for (const Word& word : words_)
        lanes[lane][word.memory] = workspace[word.slot].v[lane] + zero_;
    }
  }
}

template <class S>
void Transfer<S>::poison(Pack<S>* workspace, PackMask<S> failed) const {
  if (integers_) return;
  for (const Word& word : words_) {
    workspace[word.slot] = select(failed, Pack<S>(Limits<S>::nan), workspace[word.slot]);
  }
}

template class Transfer<float>;
template class Transfer<double>;

}  // namespace tle
