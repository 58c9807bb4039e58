// What enable() puts in the place of the CPU's aten::bmm. Programs call that op by the thousand, on
// small batches, so the usual calls must not pass through Python. The others go to Python's gate.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>

#include "bindings/plain.h"

namespace tle {
namespace {

using Library = torch::stable::detail::StableLibrary;

struct Installed {
  Library* library = nullptr;  // never deleted at exit, when torch's dispatcher may be gone
  PyObject* gate = nullptr;
  int64_t request = 0, by_columns = 0;  // the kernel's, and its flag for such a B
} installed;

// Only the message of Python's error can pass the stable ABI.
Tensor by_python(const Tensor& a, const Tensor& b) {
  const py::Locked locked;
  try {
    const OptionalTensor operands[] = {a, b};
    return tensor_of(py::Object(PyObject_Call(installed.gate, to_python(operands, 2), nullptr)));
  } catch (const py::Raised&) {
    throw std::runtime_error(py::take_error());
  }
}

bool is_usual(const Tensor& a, const Tensor& b) {
  if (a.dim() != 3 || b.dim() != 3 || a.size(0) != b.size(0) || a.size(2) != b.size(1))
    return false;
  const int32_t code = dtype_code(a);
  // The stable ABI does not tell whether a complex tensor is conjugated.
  const bool is_real = dtype_index(a) < 2 || code == aoti_torch_dtype_bfloat16() ||
                       code == aoti_torch_dtype_float16();
  // That list's length is one word, which can be read without Python's lock.
  return is_real && code == dtype_code(b) && PyList_Size(the_torch->onlookers) == 0;
}

Tensor product(const Tensor& a, const Tensor& b) {
  if (!is_usual(a, b)) return by_python(a, b);
  if (dtype_index(a) < 2) {
    const OptionalTensor operands[kMaxOperands] = {a, b};
    OptionalTensor outputs[kMaxOperands];
    run(installed.request | (b.stride(2) > 1 ? installed.by_columns : 0), operands, outputs);
    if (outputs[0]) return *outputs[0];
  }
  const Tensor c = allocate({a.size(0), a.size(1), b.size(2)}, a.scalar_type(), a);
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_bmm_out(c.get(), a.get(), b.get()));
  return c;
}

}  // namespace

// Takes the gate, the request and the flag; or nothing, to give the op back.
PyObject* route_products(PyObject*, PyObject* args, PyObject*) {
  delete std::exchange(installed.library, nullptr);
  Py_DecRef(std::exchange(installed.gate, nullptr));
  if (PyTuple_Size(args) == 3) {
    int overflow;
    installed.gate = py::shared(PyTuple_GetItem(args, 0));
    installed.request = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(args, 1), &overflow);
    installed.by_columns = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(args, 2), &overflow);
    installed.library = new Library(Library::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
    installed.library->impl("bmm", TORCH_BOX(&product));
  }
  return py::shared(the_torch->none);
}

}  // namespace tle
