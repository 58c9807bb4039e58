// Real products on the CPU, read and written where they lie. A product does so little with each
// entry that moving it into a pack would cost more than the arithmetic. Here a register holds part
// of a row of C, which is a combination of the rows of B. Each sum is that of algorithms/product.h.
#pragma once

#include <algorithm>
#include <memory>

#include "algorithms/product.h"
#include "cpu/driver.h"

namespace tle::rows {

// Matrices that are evenly spaced in memory.
template <class S>
struct Run {
  S* data;
  int64_t step, row_stride, col_stride;

  S& operator()(int item, int i, int j) const {
    return data[item * step + i * row_stride + j * col_stride];
  }

  // Asks for the memory some way past an item, unless items are so small that the hardware keeps
  // up. A prefetch ignores an address outside the tensor.
  TLE_OP void prefetch(int item) const {
    constexpr int64_t kLine = 64, kAhead = 2048, kMost = 512;
    const uintptr_t ahead = uintptr_t(data + item * step) + kAhead;
    const int64_t size = step * sizeof(S), bytes = size < kLine ? 0 : std::min(size, kMost);
    for (int64_t byte = 0; byte < bytes; byte += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }
};

// C = A B for `count` items, in tiles of Height x Width; a last tile overlaps the one before it.
// Rows of B and C are contiguous. If they are shorter than Width, it reads and writes past their
// ends, in the order of memory, so that the next row of C mends what this one spilled.
template <class S, bool kRounded, int Width, int Height>
void multiply(Problem p, Run<S> a, Run<S> b, Run<S> c, int count) {
  typedef S Row __attribute__((vector_size(Width * sizeof(S)), aligned(sizeof(S)), may_alias));
  const auto tile = [&](const S* left, const S* right, S* target) __attribute__((always_inline)) {
    Row sum[Height] = {};
    for (int l = 0; l < p.n; ++l, left += a.col_stride, right += b.row_stride) {
      const Row row = *reinterpret_cast<const Row*>(right);
#pragma GCC unroll 8
      for (int r = 0; r < Height; ++r) {
        const auto term = left[r * a.row_stride] * row;
        sum[r] += kRounded ? simd::opaque(term) : term;
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Height; ++r) *reinterpret_cast<Row*>(target + r * c.row_stride) = sum[r];
  };
  if (p.m == Height && p.k <= Width) {
    for (int item = 0; item < count; ++item) {
      a.prefetch(item), b.prefetch(item), c.prefetch(item);
      tile(&a(item, 0, 0), &b(item, 0, 0), &c(item, 0, 0));
    }
    return;
  }
  for (int item = 0; item < count; ++item) {
    for (int top = 0; top < p.m; top += Height) {
      for (int side = 0; side < p.k; side += Width) {
        const int i = std::min(top, p.m - Height), j = std::max(0, std::min(side, p.k - Width));
        tile(&a(item, i, 0), &b(item, 0, 0) + j, &c(item, i, 0) + j);
      }
    }
  }
}

template <class S>
struct Tiling {
  int width;
  void (*multiply)(Problem, Run<S>, Run<S>, Run<S>, int);
};

inline constexpr int kMaxHeight = 8;  // enough independent sums to hide the latency of each
using Heights = std::make_integer_sequence<int, kMaxHeight>;

// The narrowest register that holds a row, and rows in equal blocks.
template <class S, bool kRounded, int Width = 16 / sizeof(S), int... H>
Tiling<S> tiling_of(Problem p, std::integer_sequence<int, H...> heights) {
  if constexpr (Width < kLanes<S>) {
    if (p.k > Width) return tiling_of<S, kRounded, 2 * Width>(p, heights);
  }
  static constexpr Tiling<S> tilings[] = {{Width, multiply<S, kRounded, Width, H + 1>}...};
  const int blocks = (p.m - 1) / kMaxHeight + 1;
  return tilings[(p.m - 1) / blocks];
}

// Feeds `multiply` with runs of a launch. Where it must not touch a tensor itself (B has no
// contiguous rows, or a register would reach outside), a few items at a time pass through a buffer.
template <class S>
class Product {
 public:
  explicit Product(const Launch& launch)
      : launch_(launch),
        p_(launch.problem),
        tiling_(rounds_each_term(p_) ? tiling_of<S, true>(p_, Heights())
                                     : tiling_of<S, false>(p_, Heights())),
        pitch_(std::max(p_.k, tiling_.width)),
        buffered_(std::max(1, kBufferSize / (std::max(p_.m, p_.n) * pitch_))) {
    const Strided &b = launch.tensors[1], &c = launch.tensors[2];
    const Batch& batch = launch.batch;
    if (b.col_stride == 1 || p_.k == 1) {
      last_safe_b_ = p_.k - pitch_;
      for (int d = 0; d < batch.dims; ++d)
        last_safe_b_ += (batch.sizes[d] - 1) * b.batch_strides[d];
    }
    if (p_.k < pitch_) {
      const bool is_dense = c.linear && c.batch_strides[0] == p_.m * p_.k && c.row_stride == p_.k;
      spilled_ = is_dense ? (pitch_ - p_.k - 1) / (p_.m * p_.k) + 1 : batch.count;
    }
  }

  // Multiplies the items from `begin` to `end`, and writes to no others.
  void operator()(int64_t begin, int64_t end) const {
    const Strided* tensors = launch_.tensors;
    const bool linear = tensors[0].linear && tensors[1].linear && tensors[2].linear;
    const int64_t length = linear ? launch_.batch.count : launch_.batch.sizes[0];
    Buffer b_buffer, c_buffer;
    for (int64_t first = begin, count; first < end; first += count) {
      count = std::min({end - first, length - first % length, kLongestRun});
      const Run<S> a = run_at(0, first), c = run_at(2, first);
      Run<S> b = run_at(1, first);

      const int64_t room = last_safe_b_ - (b.data - static_cast<S*>(tensors[1].data));
      const int64_t safe_b = room < 0 ? 0 : b.step == 0 ? count : room / b.step + 1;
      const int64_t safe_c = end - first - spilled_;
      count = std::min(count, safe_b > 0 ? safe_b : b.step == 0 ? count : buffered_);
      count = std::min(count, safe_c > 0 ? safe_c : buffered_);
      if (safe_b <= 0) {
        const Run<S> copy = b_buffer.run(p_.n, pitch_, b.step == 0 ? 1 : count);
        copy_run(b, copy, p_.n, b.step == 0 ? 1 : count);
        b = {copy.data, b.step == 0 ? 0 : copy.step, pitch_, 1};
      }
      const Run<S> target = safe_c > 0 ? c : c_buffer.run(p_.m, pitch_, count);
      tiling_.multiply(p_, a, b, target, int(count));
      if (safe_c <= 0) copy_run(target, c, p_.m, count);
    }
  }

 private:
  static constexpr int kBufferSize = 2048;  // entries; it stays in the first cache
  static constexpr int64_t kLongestRun = 1 << 20;

  class Buffer {
   public:
    // Unused lanes hold zeros, since a stray subnormal number would slow the arithmetic.
    Run<S> run(int rows, int pitch, int64_t count) {
      const int64_t size = count * rows * pitch;
      if (size > kBufferSize && !large_) large_.reset(new S[size]);  // then `count` is always 1
      S* const data = large_ ? large_.get() : small_;
      if (size > cleared_) std::fill(data + std::exchange(cleared_, size), data + size, S(0));
      return {data, rows * pitch, pitch, 1};
    }

   private:
    S small_[kBufferSize];
    std::unique_ptr<S[]> large_;
    int64_t cleared_ = 0;
  };

  Run<S> run_at(int operand, int64_t item) const {
    const Strided& tensor = launch_.tensors[operand];
    return {static_cast<S*>(tensor.data) + tensor.offset(launch_.batch, item),
            tensor.batch_strides[0], tensor.row_stride, tensor.col_stride};
  }

  // The items are innermost, because theirs is the one long loop.
  void copy_run(Run<S> from, Run<S> to, int rows, int64_t count) const {
    for (int j = 0; j < p_.k; ++j) {
      for (int i = 0; i < rows; ++i) {
        const S* source = &from(0, i, j);
        S* target = &to(0, i, j);
#pragma GCC unroll 4
        for (int64_t item = 0; item < count; ++item)
          target[item * to.step] = source[item * from.step];
      }
    }
  }

  const Launch& launch_;
  Problem p_;
  Tiling<S> tiling_;
  int pitch_;
  int64_t buffered_;          // how many items a buffer holds
  int64_t last_safe_b_ = -1;  // the greatest offset at which an item of B can be read in place
  int64_t spilled_ = 0;       // how many later items of C the last row of one reaches into
};

// Runs the product unless packs would be faster, and returns whether it did.
template <class S>
bool run(const Launch& launch, const Executor& executor) {
  const Problem p = launch.problem;
  if (p.m == 0 || p.n == 0 || p.k == 0) return false;
  if (p.k > 1 && launch.tensors[2].col_stride != 1) return false;  // a routed call's C by columns
  // Packs are better at transposing B, and at filling a register when its rows are single entries.
  const Strided& b = launch.tensors[1];
  const bool is_shared = b.linear && b.batch_strides[0] == 0;
  const bool fills_pack = launch.batch.count >= kLanes<S> / 2;
  if (fills_pack && (p.k == 1 ? p.n > 4 : b.col_stride != 1 && !is_shared)) return false;
  if (fills_pack && p.m * p.n * p.k <= 8) return false;  // so little work that the loops would show
  const Product<S> product(launch);
  // Waking another thread takes some 10,000 cycles.
  const int64_t cycles = 8 + int64_t(p.m) * p.n * ((p.k - 1) / kLanes<S> + 1);
  executor.for_ranges(launch.batch.count, 20000 / cycles + 1,
                      [&](int64_t begin, int64_t end) { product(begin, end); });
  return true;
}

}  // namespace tle::rows
