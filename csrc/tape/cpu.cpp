// Runs a tape over a batch on the CPU, a tile of one to four packs at a time.
#include <memory>

#include "cpu/transfer.h"
#include "tape/interpreter.h"

namespace tle::tape {
namespace {

// More planes spread the cost of decoding, until the registers outgrow a cache.
constexpr int64_t kFourPlanesBytes = 96 << 10, kTwoPlanesBytes = 4 << 20;
constexpr int64_t kScratchBytes = 64 << 20;  // for a thread, unless one plane needs more
constexpr double kGrainCycles = 20000;       // repays waking a thread, and its setup
// A block is as long as the number of blocks asks for, unless its terms would then take much room.
constexpr int64_t kMostBlocks = 256;
constexpr double kScatteringCycles = 1e6;
constexpr int kTilesInLanes = 32;  // how many are summed in their own precision, before double

// The tensors of one real type that pass whole through registers.
template <class S, int Planes>
class Ports {
 public:
  Ports(const Job& job, const Batch& batch, Totals& totals) {
    for (size_t i = 0; i < job.tensors.size(); ++i) {
      const Buffer& buffer = job.tape.buffers[i];
      if (buffer.first < 0 || buffer.words == 0 || registers_for(buffer.type) != kWidth) continue;
      const Items& items = job.tensors[i];
      const Matrix<S> registers(nullptr, buffer.first * Planes, items.rows, items.cols,
                                items.cols * kPacks, kPacks);
      if (!job.tape.is_output(i)) {
        loads_[buffer.shared].emplace_back(registers, items.strided, batch);
      } else if (!buffer.shared) {
        stores_.emplace_back(registers, items.strided, batch).keep_signs_of_zeros();
      } else {
        for (int e = 0; e < buffer.words; ++e)
          sums_.push_back({buffer.first + e * kWidth, totals.of(i) + e});
      }
    }
  }

  size_t sums() const { return sums_.size(); }

  // Packs past the end repeat the last item.
  void load(const Machine<Planes>& machine, bool shared, int64_t start) const {
    for (int t = 0; t < kPacks && !loads_[shared].empty(); ++t) {
      const int first = shared ? 0 : std::min(t * W, machine.count - 1);
      const int count = shared ? 1 : std::min(W, machine.count - first);
      for (const Transfer<S>& input : loads_[shared])
        input.load(machine.template at<Pack<S>>(0) + t, start + first, count);
    }
  }

  void store(const Machine<Planes>& machine, int64_t start, Pack<S>* in_lanes) const {
    for (int t = 0; t * W < machine.count; ++t) {
      const int count = std::min(W, machine.count - t * W);
      for (const Transfer<S>& output : stores_)
        output.store(machine.template at<Pack<S>>(0) + t, start + t * W, count);
      const PackMask<S> exists = mask_of<S>(machine.existing() >> t * W);
      for (size_t e = 0; e < sums_.size(); ++e) {
        const Pack<S> term = machine.template at<Pack<S>>(sums_[e].index)[t];
        in_lanes[e] = in_lanes[e] + select(exists, term, Pack<S>(0));
      }
    }
  }

  void drain(Pack<S>* in_lanes, Terms& terms) const {
    for (size_t e = 0; e < sums_.size(); ++e) {
      double sum = 0;
      for (int lane = 0; lane < W; ++lane) sum += in_lanes[e].v[lane];
      terms.add(sums_[e].total, sum);
      in_lanes[e] = 0;
    }
  }

 private:
  static constexpr int W = kLanes<S>, kWidth = sizeof(S) / 4, kPacks = Planes * kWidth;

  struct Sum {
    int index;
    Total* total;
  };
  std::vector<Transfer<S>> loads_[2], stores_;
  std::vector<Sum> sums_;
};

// In packs.
int64_t scratch_size(const Buffer& buffer, int planes) {
  const int64_t packs = buffer.words * registers_for(buffer.type);
  return buffer.shared ? packs / kLanes<float> + 1 : packs * planes;
}

int64_t scratch_size(const Tape& tape, int planes) {
  int64_t packs = 0;
  for (size_t i = tape.inputs + tape.outputs; i < tape.buffers.size(); ++i)
    packs += scratch_size(tape.buffers[i], planes);
  return packs;
}

template <int Planes>
class Driver {
 public:
  explicit Driver(const Job& job)
      : job_(job),
        tape_(job.tape),
        batch_{1, {job.count}, job.count},
        totals_(job),
        floats_(job, batch_, totals_),
        doubles_(job, batch_, totals_),
        tiles_((job.count + kItems - 1) / kItems) {
    const double cycles = Planes * (tape_.cycles + tape_.registers);
    int64_t longest = (tiles_ + kMostBlocks - 1) / kMostBlocks;
    for (int i = tape_.inputs; tape_.is_output(i); ++i) {
      if (tape_.buffers[i].shared && tape_.buffers[i].addressed)
        longest = std::min(longest, int64_t(kScatteringCycles / cycles));
    }
    per_block_ = std::max(int64_t(kGrainCycles / cycles) + 1, longest);
    blocks_ = (tiles_ + per_block_ - 1) / per_block_;
  }

  std::vector<Flag> run(const Executor& executor) {
    // Items may take very different numbers of steps, so each thread takes the next free block.
    executor.for_ranges(blocks_, 1, [&](int64_t, int64_t) {
      try {
        if (next_block_ < blocks_) work();
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
        totals_.abandon();
      }
    });
    if (out_of_memory_) throw std::runtime_error("torch_linalg_ext: could not allocate scratch");
    totals_.store();
    return std::move(flags_);
  }

 private:
  static constexpr int kItems = Machine<Planes>::kItems;

  void work() {
    const size_t registers = size_t(tape_.registers) * Planes;
    const size_t sums = floats_.sums() + doubles_.sums();
    const std::unique_ptr<Pack<float>[]> memory(
        new Pack<float>[registers + tape_.workspace + sums + scratch_size(tape_, Planes)]);
    Pack<float>* const float_sums = memory.get() + registers + tape_.workspace;
    auto* const double_sums = reinterpret_cast<Pack<double>*>(float_sums + floats_.sums());
    std::fill_n(float_sums, sums, Pack<float>(0));
    std::vector<View> views = views_of(float_sums + sums);
    Terms terms;
    Machine<Planes> machine{memory.get(),
                            memory.get() + registers,
                            tape_.sites.data(),
                            views.data(),
                            &terms,
                            &job_.stop,
                            kItems};
    set_up(machine);

    for (int64_t block; (block = next_block_++) < blocks_;) {
      terms = totals_.begin(block);
      const int64_t length = std::min(per_block_, tiles_ - block * per_block_);
      for (int64_t done = 1; done <= length && !job_.stop; ++done) {
        const int64_t start = (block * per_block_ + done - 1) * kItems;
        machine.count = int(std::min<int64_t>(kItems, job_.count - start));
        aim(views, start);
        floats_.load(machine, false, start), doubles_.load(machine, false, start);
        execute(machine, tape_.body.data());
        floats_.store(machine, start, float_sums), doubles_.store(machine, start, double_sums);
        report(machine, start);
        if (done % kTilesInLanes == 0 || done == length)
          floats_.drain(float_sums, terms), doubles_.drain(double_sums, terms);
      }
      totals_.end(block, std::move(terms));
    }
  }

  std::vector<View> views_of(Pack<float>* scratch) {
    std::vector<View> views;
    for (const Buffer& buffer : tape_.buffers) {
      const size_t i = views.size();
      View& view = views.emplace_back(View{nullptr, buffer.words, 1, 0, buffer.type, false});
      if (i >= job_.tensors.size()) {
        view.data = std::exchange(scratch, scratch + scratch_size(buffer, Planes));
        if (!buffer.shared) view.word_stride = kItems, view.item_stride = 1;
      } else if (buffer.shared && tape_.is_output(i)) {
        view.data = totals_.of(i), view.is_total = true;
      } else {
        view.data = job_.tensors[i].strided.data;
        view.item_stride = job_.tensors[i].strided.batch_strides[0];
      }
    }
    return views;
  }

  // Points the views of the tensors at a tile's first item.
  void aim(std::vector<View>& views, int64_t start) const {
    for (size_t i = 0; i < job_.tensors.size(); ++i) {
      const Buffer& buffer = tape_.buffers[i];
      if (!buffer.addressed || buffer.shared) continue;
      with_type(buffer.type, [&](auto element) {
        auto* const data = static_cast<decltype(element)*>(job_.tensors[i].strided.data);
        auto* const first = data + start * views[i].item_stride;
        if (buffer.zeroed)
          std::fill_n(first, std::min<int64_t>(kItems, job_.count - start) * buffer.words, 0);
        views[i].data = first;
      });
    }
  }

  void set_up(const Machine<Planes>& machine) const {
    for (const Constant& constant : tape_.constants) {
      if (constant.type == Type::kFloat) {
        std::fill_n(machine.template at<float>(constant.index), kItems,
                    float(reinterpret<double>(constant.bits)));
      } else {
        std::fill_n(machine.template at<int64_t>(constant.index),
                    constant.type == Type::kBool ? 1 : kItems, constant.bits);
      }
    }
    floats_.load(machine, true, 0), doubles_.load(machine, true, 0);
    execute(machine, tape_.setup.data());
  }

  void report(const Machine<Planes>& machine, int64_t start) {
    for (size_t signal = 0; signal < tape_.signals.size(); ++signal) {
      const Truths due = *machine.template at<Truths>(tape_.signals[signal]) & machine.existing();
      if (!due) continue;
      const std::lock_guard lock(mutex_);
      for_each_item(due, [&](int item) { flags_.push_back({start + item, int(signal)}); });
    }
  }

  const Job& job_;
  const Tape& tape_;
  Batch batch_;
  Totals totals_;
  Ports<float, Planes> floats_;
  Ports<double, Planes> doubles_;
  int64_t tiles_, per_block_, blocks_;
  std::atomic<int64_t> next_block_ = 0;
  std::atomic<bool> out_of_memory_ = false;
  std::mutex mutex_;
  std::vector<Flag> flags_;
};

}  // namespace

std::vector<Flag> run(const Job& job, const Executor& executor) {
  const auto fits = [&](int planes, int64_t bytes) {
    return planes <= job.tape.most_planes && job.count > (planes - 1) * kLanes<float> &&
           int64_t(planes) * job.tape.registers * kPackBytes <= bytes &&
           scratch_size(job.tape, planes) * kPackBytes <= kScratchBytes;
  };
  if (fits(4, kFourPlanesBytes)) return Driver<4>(job).run(executor);
  if (fits(2, kTwoPlanesBytes)) return Driver<2>(job).run(executor);
  return Driver<1>(job).run(executor);
}

}  // namespace tle::tape
