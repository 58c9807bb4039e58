// The ops that load and run tapes (tape/tape.h). Python knows a loaded tape by a number.
#pragma once

#include <string>

#include "bindings/tensors.h"

namespace tle {

int64_t find_instruction(std::string name);

// Whether this library runs whole tapes, rather than their segments.
bool runs_whole_tapes();

int64_t load_tape(Tensor words);
void free_tape(int64_t tape);

// The outputs for `count` items. If an item's status is not zero, a tensor of all statuses follows.
std::vector<Tensor> run_tape(int64_t tape, int64_t count, std::vector<Tensor> inputs);

// Runs the body of a tape that has no calls. `code` is a copy of that body on the device.
void run_segment(int64_t tape, Tensor code, Tensor registers);

}  // namespace tle
