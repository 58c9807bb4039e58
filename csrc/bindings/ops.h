// The ops that each of our libraries defines, in a namespace of its own. They are private: the
// public ops are defined in Python, check their arguments there, and call these. The checks here
// only keep a kernel inside its memory.
#pragma once

#include <optional>
#include <string>

#include "bindings/tensors.h"

namespace tle {

using OptionalTensor = std::optional<Tensor>;

// A call's `request` holds the flags of the kernel's options, and above them these fields.
inline constexpr int kConjugateBit = kMaxOptions;  // one for each input that is a conjugate view
inline constexpr int kOmitCleanInfoBit = kConjugateBit + kMaxOperands;  // None for an all-zero info
inline constexpr int kInsistBit = kOmitCleanInfoBit + 1;  // run even where ATen would be faster
inline constexpr int kKernelBit = kInsistBit + 1;         // the kernel's place in this library
inline constexpr int kColumnMajorBit = 40;                // for the matrices of the outputs
inline constexpr int kAtOnceBit =
    41;  // the call is replayed, so it starts about as soon as torch's
inline constexpr int kRoutedBit = 42;  // the rival is torch itself, without our checks around it

const CompiledKernel& kernel_of(int64_t request);

int32_t dtype_code(const Tensor& tensor);  // the stable ABI's

// The place of its dtype in CompiledKernel::typed, or 4.
int dtype_index(const Tensor& tensor);

// Runs a kernel. `outputs` gets those that its options ask for and then `info`, or nothing if the
// plan leaves the call to ATen. Returns whether a matrix may have failed.
bool run(int64_t request, const OptionalTensor* inputs, OptionalTensor* outputs);

// isclose. Bit 0 of `flags` is equal_nan, bit 1 conjugates a, and bit 2 reduces as allclose does.
// The tolerances are both tensors, or else both numbers.
Tensor compare_tensors(Tensor a, Tensor b, OptionalTensor rtols, OptionalTensor atols, double rtol,
                       double atol, int64_t flags);

}  // namespace tle
