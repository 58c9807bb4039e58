// A tape: a whole function of one item, as instructions (instructions.h) and calls of kernels.
// torch_linalg_ext/_fuse/tape/ writes it, and load.cpp checks it.
#pragma once

#include <atomic>
#include <string_view>
#include <vector>

#include "core/launch.h"

namespace tle::tape {

// Of a real number in memory. A complex number is two, the real part first.
enum class Type { kFloat, kDouble, kInt64, kInt32, kInt16, kInt8, kUInt8, kBool };

constexpr bool is_real(Type type) { return type == Type::kFloat || type == Type::kDouble; }
constexpr int registers_for(Type type) { return type == Type::kFloat ? 1 : 2; }

// Calls use(E()) with the C++ type.
template <class Use>
void with_type(Type type, Use use) {
  // clang-format off
  switch (type) {
    case Type::kFloat: return use(float());
    case Type::kDouble: return use(double());
    case Type::kInt64: return use(int64_t());
    case Type::kInt32: return use(int32_t());
    case Type::kInt16: return use(int16_t());
    case Type::kInt8: return use(int8_t());
    default: return use(uint8_t());
  }
  // clang-format on
}

// An input, an output or scratch: `words` numbers for each item, in row-major order.
struct Buffer {
  Type type;
  bool complex;
  bool shared;  // by all items; for an output, that makes it their sum
  // If not negative, the driver moves the words between the tensor and the registers from this one.
  int first;
  bool zeroed;  // an output that the program only adds to
  std::vector<int64_t> shape;
  int64_t words;
  bool addressed = false;  // by an instruction
};

struct Constant {
  int index;
  Type type;
  int64_t bits;  // of a double, for both real types
};

// A kernel on one problem, and where a `call`'s registers go in its workspace.
struct Site {
  void* routine;
  bool wide;  // double rather than float
  Problem problem;
  std::vector<int> inputs, zeros, outputs;
  std::vector<bool> spoils;  // for each of `outputs`: whether a failure makes it NaN
};

struct Tape {
  int registers;
  int most_planes;
  std::vector<Buffer> buffers;  // the inputs, the outputs, then scratch
  int inputs, outputs;
  std::vector<int> signals;  // truth values that Python must hear of
  std::vector<Constant> constants;
  std::vector<Site> sites;
  std::vector<int32_t> setup, body;  // what is the same for all items, and the rest
  int workspace = 0;                 // the most words that a kernel needs
  double cycles = 0;                 // of the body on one pack, roughly

  bool is_output(int buffer) const { return inputs <= buffer && buffer < inputs + outputs; }
};

// Throws unless every instruction is whole and stays within the registers.
Tape load(const int64_t* words, int64_t count);

// A tensor's items as matrices of real numbers.
struct Items {
  Strided strided;
  int rows, cols;
};

struct Flag {
  int64_t item;
  int signal;
};

struct Job {
  const Tape& tape;
  int64_t count;
  std::vector<Items> tensors;     // the inputs, then the outputs, which are contiguous
  const std::atomic<bool>& stop;  // once it is set, the run ends early
};

std::vector<Flag> run(const Job& job, const Executor& executor);

// The opcode of a name in instructions.h, or -1.
int find_instruction(std::string_view name);

}  // namespace tle::tape
