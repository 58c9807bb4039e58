// Runs a tape over a batch on the CPU, a tile of one to four packs at a time.
#include <algorithm>
#include <memory>

#include "cpu/driver.h"
#include "cpu/transfer.h"
#include "tape/functions.h"
#include "tape/tape.h"

namespace tle::tape {
namespace {

// More planes spread the cost of decoding, until the registers outgrow a cache.
constexpr int64_t kFourPlanesBytes = 96 << 10, kTwoPlanesBytes = 4 << 20;
constexpr int64_t kGrainCycles = 20000;  // repays waking a thread, and its setup
// The batch is cut into blocks by its size alone, so sums do not depend on the number of threads.
constexpr int64_t kMostBlocks = 256, kMostPartialSums = 1 << 20;
constexpr int kTilesInLanes = 32;  // how many are summed in their own precision, before double

template <class S, int Planes>
struct PackMachine {
  using Lane = Pack<S>;
  static constexpr int planes = Planes, accumulators = kPackBytes == 64 ? 28 : 14;
  Lane* registers;
  Lane* workspace;
  const Site* sites;

  TLE_OP Lane* at(int32_t index) const { return registers + size_t(uint32_t(index)) * Planes; }

  template <Opcode op>
  static TLE_OP Lane function(Lane x, Lane y) {
    return PackFunction<op>::of(x, y);
  }

  TLE_OP void call(int32_t site, const int32_t* operands) const {
    call_kernel(*this, sites[site], operands);
  }

  __attribute__((noinline)) static void call_kernel(PackMachine machine, const Site& site,
                                                    const int32_t* inputs) {
    Lane* const workspace = machine.workspace;
    const size_t given = site.inputs.size(), made = site.outputs.size();
    const int *const to = site.inputs.data(), *const from = site.outputs.data();
    const int32_t* const outputs = inputs + given;
    for (int t = 0; t < Planes; ++t) {
      for (size_t e = 0; e < given; ++e) workspace[to[e]] = machine.at(inputs[e])[t];
      for (const int slot : site.zeros) workspace[slot] = 0;
      const Lane info = reinterpret_cast<PackKernel<S>>(site.routine)(workspace, site.problem);
      if (const auto failed = info != 0; any(failed)) {
        for (size_t e = 0; e < made; ++e) {
          if (site.spoils[e])
            workspace[from[e]] = select(failed, Lane(Limits<S>::nan), workspace[from[e]]);
        }
      }
      // Adding zero clears the sign of a zero, which is the one thing that other lanes can change.
      for (size_t e = 0; e < made; ++e) machine.at(outputs[e])[t] = workspace[from[e]] + Lane(0);
      machine.at(outputs[made])[t] = info;
    }
  }
};

template <class S, int Planes>
class Driver {
 public:
  explicit Driver(const Job& job) : job_(job), tape_(job.tape), stores_(tape_.outputs.size()) {
    batch_.dims = 1;
    batch_.count = batch_.sizes[0] = job.count;
    loads_.reserve(tape_.inputs.size());
    for (size_t i = 0; i < tape_.inputs.size(); ++i) {
      const Items& items = job.inputs[i];
      loads_.emplace_back(operand(tape_.inputs[i].first, items.rows, items.cols), items.strided,
                          batch_);
    }
    targets_.resize(tape_.outputs.size());
    for (size_t i = 0; i < tape_.outputs.size(); ++i) {
      const Output& output = tape_.outputs[i];
      if (output.summed) {
        for (int e = 0; e < output.words; ++e) summed_.push_back(output.first + e);
      } else if (output.words > 0) {
        targets_[i].data = job.outputs[i];
        targets_[i].batch_strides[0] = output.words;
        targets_[i].row_stride = targets_[i].col_stride = 1;
        stores_[i] = Transfer<S>(operand(output.first, output.words, 1), targets_[i], batch_);
      }
    }
  }

  std::vector<Flag> run(const Executor& executor) {
    const int64_t tiles = (job_.count + kTile - 1) / kTile, sums = summed_.size();
    const int64_t most = std::clamp<int64_t>(kMostPartialSums / (sums + 1), 1, kMostBlocks);
    const int64_t grain = kGrainCycles / (Planes * (tape_.cycles + tape_.registers)) + 1;
    const int64_t per_block = std::max(grain, (tiles + most - 1) / most);
    const int64_t blocks = (tiles + per_block - 1) / per_block;
    std::vector<double> partial(blocks * sums);
    std::vector<std::vector<Flag>> flags(blocks);

    executor.for_ranges(blocks, 1, [&](int64_t begin, int64_t end) {
      const size_t registers = size_t(tape_.registers) * Planes;
      const std::unique_ptr<Pack<S>[]> memory(new Pack<S>[registers + tape_.workspace + sums]);
      const Machine machine{memory.get(), memory.get() + registers, tape_.sites.data()};
      Pack<S>* const in_lanes = machine.workspace + tape_.workspace;
      std::fill_n(in_lanes, sums, Pack<S>(0));
      set_up(machine);
      for (int64_t block = begin; block < end; ++block) {
        const int64_t length = std::min(per_block, tiles - block * per_block);
        for (int64_t done = 1; done <= length; ++done) {
          run_tile(machine, (block * per_block + done - 1) * kTile, in_lanes, flags[block]);
          if (done % kTilesInLanes == 0 || done == length)
            drain(in_lanes, partial.data() + block * sums);
        }
      }
    });

    store_sums(partial, blocks);
    std::vector<Flag> all;
    for (const auto& some : flags) all.insert(all.end(), some.begin(), some.end());
    return all;
  }

 private:
  using Machine = PackMachine<S, Planes>;
  static constexpr int W = kLanes<S>, kTile = W * Planes;

  static Operand operand(int first, int rows, int cols) {
    return Matrix<S>(nullptr, first * Planes, rows, cols, cols * Planes, Planes);
  }

  __attribute__((noinline)) static void interpret(Machine machine,
                                                  const std::vector<int32_t>& code) {
    execute(machine, code.data());
  }

  void load(Machine machine, bool shared, int plane, int64_t first, int count) const {
    for (size_t i = 0; i < loads_.size(); ++i) {
      const Input& input = tape_.inputs[i];
      if (input.shared == shared && input.used && input.words > 0)
        loads_[i].load(machine.registers + plane, first, count);
    }
  }

  void set_up(Machine machine) const {
    for (const Constant& constant : tape_.constants) {
      std::fill_n(machine.at(constant.index), Planes, Pack<S>(constant.value));
    }
    for (int t = 0; t < Planes; ++t) load(machine, true, t, 0, 1);
    interpret(machine, tape_.setup);
  }

  void run_tile(Machine machine, int64_t start, Pack<S>* in_lanes, std::vector<Flag>& flags) const {
    for (int t = 0; t < Planes; ++t) {
      // Planes past the end repeat the last item.
      const int64_t first = std::min(start + t * W, job_.count - 1);
      load(machine, false, t, first, int(std::min<int64_t>(W, job_.count - first)));
    }
    interpret(machine, tape_.body);
    for (int t = 0; t < Planes && start + t * W < job_.count; ++t) {
      const int64_t first = start + t * W;
      const int count = int(std::min<int64_t>(W, job_.count - first));
      for (const Transfer<S>& output : stores_) output.store(machine.registers + t, first, count);
      if (count == W) {
        for (size_t e = 0; e < summed_.size(); ++e)
          in_lanes[e] = in_lanes[e] + machine.at(summed_[e])[t];
      } else {
        Pack<S> lanes;
        for (int lane = 0; lane < W; ++lane) lanes.v[lane] = S(lane);
        for (size_t e = 0; e < summed_.size(); ++e) {
          in_lanes[e] = in_lanes[e] + select(lanes < count, machine.at(summed_[e])[t], Pack<S>(0));
        }
      }
      if (const Pack<S> status = machine.at(tape_.status)[t]; any(status != 0)) {
        for (int lane = 0; lane < count; ++lane) {
          if (status.v[lane] != 0)
            flags.push_back({first + lane, status.v[lane] < 256 ? int(status.v[lane]) : 1});
        }
      }
    }
  }

  void drain(Pack<S>* in_lanes, double* sums) const {
    for (size_t e = 0; e < summed_.size(); ++e) {
      double sum = 0;
      for (int lane = 0; lane < W; ++lane) sum += in_lanes[e].v[lane];
      sums[e] += sum;
      in_lanes[e] = 0;
    }
  }

  void store_sums(const std::vector<double>& partial, int64_t blocks) const {
    size_t place = 0;
    for (size_t i = 0; i < tape_.outputs.size(); ++i) {
      for (int e = 0; tape_.outputs[i].summed && e < tape_.outputs[i].words; ++e, ++place) {
        double sum = 0;
        for (int64_t block = 0; block < blocks; ++block)
          sum += partial[block * summed_.size() + place];
        static_cast<S*>(job_.outputs[i])[e] = S(sum);
      }
    }
  }

  const Job& job_;
  const Tape& tape_;
  Batch batch_;
  std::vector<Strided> targets_;
  std::vector<Transfer<S>> loads_, stores_;
  std::vector<int> summed_;  // registers
};

template <class S>
std::vector<Flag> run_typed(const Job& job, const Executor& executor) {
  const int64_t plane = int64_t(job.tape.registers) * kPackBytes;
  if (job.count > 3 * kLanes<S> && 4 * plane <= kFourPlanesBytes)
    return Driver<S, 4>(job).run(executor);
  if (job.count > kLanes<S> && 2 * plane <= kTwoPlanesBytes) return Driver<S, 2>(job).run(executor);
  return Driver<S, 1>(job).run(executor);
}

}  // namespace

std::vector<Flag> run(const Job& job, const Executor& executor) {
  return (job.tape.wide ? run_typed<double> : run_typed<float>)(job, executor);
}

}  // namespace tle::tape
