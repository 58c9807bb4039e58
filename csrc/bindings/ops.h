// The ops that each of our libraries defines, in a namespace of its own. They are private: the
// public ops are defined in Python, check their arguments there, and call these. The checks here
// only keep a kernel inside its memory.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "bindings/tensors.h"

namespace tle {

using OptionalTensor = std::optional<Tensor>;
using Inputs = std::array<OptionalTensor, kMaxInputs>;
using Outputs = std::array<OptionalTensor, 4>;

// The number by which `run` knows a kernel.
int64_t find_kernel(std::string name);

// Runs a kernel and returns its outputs, padded with None, and last its `info`.
// Bits 0 to 7 of `request` are the kernel's flags. Bits 8 to 13 mark the inputs that are conjugate
// views. With bit 14, `info` is None when it is known to be all zero. The kernel's number follows.
// There is one op for each number of inputs, because an unused argument costs time.
Outputs run(int64_t request, const Inputs& inputs);

// isclose. Bit 0 of `flags` is equal_nan, bit 1 conjugates a, and bit 2 reduces as allclose does.
// The tolerances are both tensors, or else both numbers.
Tensor compare_tensors(Tensor a, Tensor b, OptionalTensor rtols, OptionalTensor atols, double rtol,
                       double atol, int64_t flags);

}  // namespace tle
