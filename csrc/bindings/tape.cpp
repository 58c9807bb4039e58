// The ops that load and run tapes (tape/tape.h). Python knows a loaded tape by a number.
#include "tape/tape.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "bindings/interruption.h"
#include "bindings/library.h"
#include "bindings/tensors.h"

namespace tle {
namespace {

class Shelf {
 public:
  int64_t add(tape::Tape tape) {
    const std::lock_guard lock(mutex_);
    tapes_[++last_] = std::make_shared<const tape::Tape>(std::move(tape));
    return last_;
  }
  void remove(int64_t number) {
    const std::lock_guard lock(mutex_);
    tapes_.erase(number);
  }
  std::shared_ptr<const tape::Tape> find(int64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = tapes_.find(number);
    STD_TORCH_CHECK(found != tapes_.end(), "torch_linalg_ext: no such tape");
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<const tape::Tape>> tapes_;
  int64_t last_ = 0;
} shelf;

ScalarType dtype_of(const tape::Buffer& buffer) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::Double, ScalarType::Long,
                                   ScalarType::Int,   ScalarType::Short,  ScalarType::Char,
                                   ScalarType::Byte,  ScalarType::Bool};
  if (!buffer.complex) return kTypes[int(buffer.type)];
  return buffer.type == tape::Type::kFloat ? ScalarType::ComplexFloat : ScalarType::ComplexDouble;
}

// A real item of up to two dimensions may have any strides, unless the program computes addresses
// in it. Any other must be contiguous.
tape::Items items_of(const Tensor& tensor, const tape::Buffer& buffer, int64_t count) {
  const int parts = 1 + buffer.complex, first = !buffer.shared, rank = int(buffer.shape.size());
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  STD_TORCH_CHECK(tensor.scalar_type() == dtype_of(buffer) && tensor.is_cpu(),
                  "torch_linalg_ext: a tape's input has the wrong dtype or device");
  STD_TORCH_CHECK(int(sizes.size()) == first + rank && (buffer.shared || sizes[0] == count) &&
                      std::equal(buffer.shape.begin(), buffer.shape.end(), sizes.begin() + first),
                  "torch_linalg_ext: a tape's input has the wrong shape");
  tape::Items items{{}, buffer.first < 0 ? 0 : int(buffer.words), 1};
  items.strided.row_stride = items.strided.col_stride = 1;
  if (tensor.numel() == 0) return items;
  items.strided.data = const_cast<void*>(tensor.const_data_ptr());
  STD_TORCH_CHECK(items.strided.data, "torch_linalg_ext: a tensor has no data");
  items.strided.batch_strides[0] = buffer.shared ? 0 : strides[0] * parts;
  if (buffer.addressed || (buffer.first >= 0 && (buffer.complex || rank > 2))) {
    for (int64_t d = first + rank - 1, stride = 1; d >= first; stride *= sizes[d--]) {
      STD_TORCH_CHECK(sizes[d] == 1 || strides[d] == stride,
                      "torch_linalg_ext: a tape's input is not contiguous");
    }
  } else if (rank > 0 && buffer.first >= 0) {
    items.rows = int(sizes[first]);
    items.cols = int(buffer.words) / items.rows;
    items.strided.row_stride = strides[first];
    if (rank == 2) items.strided.col_stride = strides[first + 1];
  }
  return items;
}

}  // namespace

int64_t find_instruction(std::string name) {
  const int opcode = tape::find_instruction(name);
  STD_TORCH_CHECK(opcode >= 0, "torch_linalg_ext: no instruction named ", name);
  return opcode;
}

int64_t load_tape(Tensor words) {
  STD_TORCH_CHECK(
      words.is_cpu() && words.scalar_type() == ScalarType::Long && words.is_contiguous(),
      "torch_linalg_ext: a tape is a contiguous int64 tensor on the CPU");
  return shelf.add(tape::load(static_cast<const int64_t*>(words.const_data_ptr()), words.numel()));
}

void free_tape(int64_t tape) { shelf.remove(tape); }

// The outputs for `count` items. If an item has a signal, a tensor with a bit for each follows.
std::vector<Tensor> run_tape(int64_t number, int64_t count, std::vector<Tensor> inputs,
                             bool interruptible) {
  const auto tape = shelf.find(number);
  STD_TORCH_CHECK(count >= 0 && !inputs.empty() && int(inputs.size()) == tape->inputs,
                  "torch_linalg_ext: the tape does not take these inputs");
  const Interruption interruption(interruptible);
  tape::Job job{*tape, count, {}, interruption.flag()};
  std::vector<Tensor> outputs;
  for (int i = 0; i < tape->inputs + tape->outputs; ++i) {
    const tape::Buffer& buffer = tape->buffers[i];
    if (tape->is_output(i)) {
      Shape shape = buffer.shape;
      if (!buffer.shared) shape.insert(shape.begin(), count);
      outputs.push_back(allocate(shape, dtype_of(buffer), inputs[0]));
    }
    job.tensors.push_back(items_of(tape->is_output(i) ? outputs.back() : inputs[i], buffer, count));
  }

  std::vector<tape::Flag> flags;
  with_executor(inputs[0], [&](const Executor& executor) { flags = tape::run(job, executor); });
  STD_TORCH_CHECK(!job.stop, "torch_linalg_ext: interrupted");
  if (!flags.empty()) {
    outputs.push_back(allocate({count}, ScalarType::Int, inputs[0]));
    int32_t* const statuses = static_cast<int32_t*>(outputs.back().data_ptr());
    std::fill_n(statuses, count, 0);
    for (const tape::Flag& flag : flags) statuses[flag.item] |= 1 << flag.signal;
  }
  return outputs;
}

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def("find_instruction(str name) -> int");
  library.def("load_tape(Tensor words) -> int");
  library.def("free_tape(int tape) -> ()");
  library.def("run_tape(int tape, int count, Tensor[] inputs, bool interruptible) -> Tensor[]");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CompositeExplicitAutograd, library) {
  library.impl("find_instruction", TORCH_BOX(&find_instruction));
  library.impl("load_tape", TORCH_BOX(&load_tape));
  library.impl("free_tape", TORCH_BOX(&free_tape));
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CPU, library) { library.impl("run_tape", TORCH_BOX(&run_tape)); }

}  // namespace tle
