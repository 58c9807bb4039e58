// A tape: a whole function of one item, as instructions (instructions.h) and calls of kernels.
// torch_linalg_ext/_fuse/assembly.py writes it, and load.cpp checks it.
#pragma once

#include <vector>

#include "core/launch.h"

namespace tle::tape {

// Inputs and outputs lie in adjacent registers, in row-major order, real parts before imaginary.
struct Input {
  int first, words;
  bool shared;  // by all items, so it has no batch dimension
  bool used;
};

struct Output {
  int first, words;
  bool summed;  // over the batch
  bool complex;
  std::vector<int64_t> shape;
};

struct Constant {
  int index;
  double value;
};

// A kernel on one problem, and where a `call`'s registers go in its workspace.
struct Site {
  void* routine;
  Problem problem;
  std::vector<int> inputs, zeros, outputs;
  std::vector<bool> spoils;  // for each of `outputs`: whether a failure makes it NaN
};

struct Tape {
  bool wide;  // double rather than float
  int registers;
  int status;  // the register that is not zero for an item that needs Python's attention
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Constant> constants;
  std::vector<Site> sites;
  std::vector<int32_t> setup, body;  // what is the same for all items, and the rest
  int workspace = 0;                 // the most words that a kernel needs
  int64_t cycles = 0;                // of the body on one pack, roughly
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
  int status;
};

struct Job {
  const Tape& tape;
  int64_t count;
  std::vector<Items> inputs;
  std::vector<void*> outputs;  // contiguous
};

std::vector<Flag> run(const Job& job, const Executor& executor);

// The opcode of a name in instructions.h, or -1.
int find_instruction(std::string_view name);

}  // namespace tle::tape
