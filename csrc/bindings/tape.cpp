// The ops that load and run tapes (tape/tape.h). Python knows a loaded tape by a number.
#include "tape/tape.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <unordered_map>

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

ScalarType dtype_of(const tape::Tape& tape, bool complex) {
  if (complex) return tape.wide ? ScalarType::ComplexDouble : ScalarType::ComplexFloat;
  return tape.wide ? ScalarType::Double : ScalarType::Float;
}

// A real item of up to two dimensions may have any strides. Any other must be contiguous.
tape::Items items_of(const Tensor& tensor, const tape::Tape& tape, const tape::Input& input,
                     int64_t count) {
  const ScalarType dtype = tensor.scalar_type();
  const int parts = dtype == dtype_of(tape, false) ? 1 : 2, first = !input.shared;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int rank = int(sizes.size()) - first;
  STD_TORCH_CHECK(dtype == dtype_of(tape, parts == 2) && tensor.is_cpu(),
                  "torch_linalg_ext: a tape's input has the wrong dtype or device");
  STD_TORCH_CHECK(rank >= 0 && (input.shared || sizes[0] == count) &&
                      tensor.numel() * parts == (input.shared ? 1 : count) * input.words,
                  "torch_linalg_ext: a tape's input has the wrong shape");
  tape::Items items{{}, input.words, 1};
  items.strided.data = const_cast<void*>(tensor.const_data_ptr());
  STD_TORCH_CHECK(items.strided.data || tensor.numel() == 0,
                  "torch_linalg_ext: a tensor has no data");
  items.strided.batch_strides[0] = input.shared ? 0 : strides[0] * parts;
  items.strided.row_stride = items.strided.col_stride = 1;
  if (parts == 2 || rank > 2) {
    STD_TORCH_CHECK(tensor.is_contiguous(), "torch_linalg_ext: a tape's input is not contiguous");
  } else if (rank > 0 && tensor.numel() > 0) {
    items.rows = int(sizes[first]);
    items.cols = input.words / items.rows;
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

std::vector<Tensor> run_tape(int64_t number, int64_t count, std::vector<Tensor> inputs) {
  const auto tape = shelf.find(number);
  STD_TORCH_CHECK(count >= 0 && !inputs.empty() && inputs.size() == tape->inputs.size(),
                  "torch_linalg_ext: the tape does not take these inputs");
  tape::Job job{*tape, count, {}, {}};
  for (size_t i = 0; i < inputs.size(); ++i) {
    job.inputs.push_back(items_of(inputs[i], *tape, tape->inputs[i], count));
  }
  std::vector<Tensor> outputs;
  for (const tape::Output& output : tape->outputs) {
    Shape shape = output.shape;
    if (!output.summed) shape.insert(shape.begin(), count);
    outputs.push_back(allocate(shape, dtype_of(*tape, output.complex), inputs[0]));
    job.outputs.push_back(outputs.back().data_ptr());
  }

  std::vector<tape::Flag> flags;
  with_executor(inputs[0], [&](const Executor& executor) { flags = tape::run(job, executor); });
  if (!flags.empty()) {
    outputs.push_back(allocate({count}, ScalarType::Byte, inputs[0]));
    uint8_t* const statuses = static_cast<uint8_t*>(outputs.back().data_ptr());
    std::fill_n(statuses, count, 0);
    for (const tape::Flag& flag : flags) statuses[flag.item] = uint8_t(flag.status);
  }
  return outputs;
}

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def("find_instruction(str name) -> int");
  library.def("load_tape(Tensor words) -> int");
  library.def("free_tape(int tape) -> ()");
  library.def("run_tape(int tape, int count, Tensor[] inputs) -> Tensor[]");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CompositeExplicitAutograd, library) {
  library.impl("find_instruction", TORCH_BOX(&find_instruction));
  library.impl("load_tape", TORCH_BOX(&load_tape));
  library.impl("free_tape", TORCH_BOX(&free_tape));
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CPU, library) { library.impl("run_tape", TORCH_BOX(&run_tape)); }

}  // namespace tle
