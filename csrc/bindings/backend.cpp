// What differs between our libraries: the namespace of their ops (TLE_NAMESPACE), and the device
// whose tensors they take (TLE_DISPATCH_KEY).
#include <torch/csrc/stable/ops.h>

#include "bindings/library.h"
#include "bindings/ops.h"
#include "bindings/plan.h"

namespace tle {

// TORCH_BOX for any number of operands.
static void boxed_run(StableIValue* stack, uint64_t arguments, uint64_t results) {
  namespace abi = torch::stable::detail;
  OptionalTensor inputs[kMaxOperands], outputs[kMaxOperands];
  for (uint64_t i = 1; i < arguments; ++i) inputs[i - 1] = abi::to<OptionalTensor>(stack[i]);
  run(abi::to<int64_t>(stack[0]), inputs, outputs);
  for (uint64_t i = 0; i < results; ++i) stack[i] = abi::from(outputs[i]);
}

// Defines an op for each kernel, and returns a line for each: its name, signature and options.
// It is called once, after loading, because only then have all the kernels registered themselves.
static std::string define_kernels() {
  using Library = torch::stable::detail::StableLibrary;
  static Library schemas(Library::Kind::FRAGMENT, TLE_TEXT(TLE_NAMESPACE), nullptr, __FILE__,
                         __LINE__);
  static Library bodies(Library::Kind::IMPL, TLE_TEXT(TLE_NAMESPACE), TLE_TEXT(TLE_DISPATCH_KEY),
                        __FILE__, __LINE__);
  std::string lines;
  for (const CompiledKernel& kernel : compiled_kernels()) {
    const Signature& signature = kernel.signature;
    std::string inputs, outputs;
    for (int i = 0; i < signature.inputs; ++i) inputs += ", Tensor? input" + std::to_string(i);
    for (int i = signature.inputs; i < signature.count; ++i) outputs += "Tensor?, ";
    const std::string name = kernel.name;
    schemas.def((name + "(int request" + inputs + ") -> (" + outputs + "Tensor?)").c_str());
    bodies.impl(kernel.name, boxed_run);
    lines += name + ";" + std::string(signature.text) + ";" + std::string(signature.options) + "\n";
  }
  return lines;
}

static std::string scheme_for(int64_t request, int64_t dtype, int64_t m, int64_t n, int64_t k,
                              int64_t batch) {
  const Plan plan(request, int(dtype), m, n, k, batch);
  return plan.scheme ? plan.scheme : "";
}

TLE_LIBRARY(TLE_NAMESPACE, library) {
  library.def("define_kernels() -> str");
  library.def("scheme(int request, int dtype, int m, int n, int k, int batch) -> str");
  library.def(
      "is_close(Tensor a, Tensor b, Tensor? rtols, Tensor? atols, float rtol, float atol,"
      " int flags) -> Tensor");
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, CompositeExplicitAutograd, library) {
  library.impl("define_kernels", TORCH_BOX(&define_kernels));
  library.impl("scheme", TORCH_BOX(&scheme_for));
}

TLE_LIBRARY_IMPL(TLE_NAMESPACE, TLE_DISPATCH_KEY, library) {
  library.impl("is_close", TORCH_BOX(&compare_tensors));
}

}  // namespace tle
