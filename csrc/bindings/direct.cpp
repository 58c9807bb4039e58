// The functions by which Python reaches the CPU's kernels without the dispatcher, whose way costs
// more than a small matrix. _dispatch/direct.py documents them.
#include <algorithm>
#include <cstring>

#include "bindings/plain.h"

namespace tle {
namespace {

// Whether none of the words has all the bits of its exponent set.
template <class Word>
bool are_finite(const void* data, int64_t bytes, Word exponent) {
  constexpr int kBlock = 16;  // which the compiler vectorizes
  const Word one = exponent & -exponent;
  Word carries[kBlock] = {}, block[kBlock];
  for (const char* next = static_cast<const char*>(data); bytes > 0; bytes -= sizeof block) {
    if (bytes >= int64_t(sizeof block)) {
      std::memcpy(block, std::exchange(next, next + sizeof block), sizeof block);
    } else {
      std::fill_n(block, kBlock, 0), std::memcpy(block, next, bytes);
    }
    for (int i = 0; i < kBlock; ++i) carries[i] |= (block[i] & exponent) + one;
  }
  return std::none_of(carries, carries + kBlock, [](Word w) { return w >> (8 * sizeof w - 1); });
}

// Whether the entries fill one stretch of memory, in any order of the dimensions.
bool is_gapless(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (int64_t filled = 1; filled < tensor.numel();) {
    size_t d = 0;
    while (d < sizes.size() && (sizes[d] == 1 || strides[d] != filled)) ++d;
    if (d == sizes.size()) return false;
    filled *= sizes[d];
  }
  return true;
}

// Nothing if the tensor is not a gapless one of the matrices' dtypes on the CPU.
std::optional<bool> is_finite(const Tensor& tensor) {
  const int dtype = dtype_index(tensor);
  const void* const data = dtype < 4 && tensor.is_cpu() ? tensor.const_data_ptr() : nullptr;
  if (!data || !is_gapless(tensor)) return {};
  const int64_t bytes = tensor.numel() * tensor.element_size();
  return dtype % 2 ? are_finite(data, bytes, uint64_t(0x7ff) << 52)
                   : are_finite(data, bytes, uint32_t(0xff) << 23);
}

PyObject* declined() { return py::shared(the_torch->not_implemented); }

bool is_option(PyObject* object) {
  return object == the_torch->yes || object == the_torch->no ||
         py::type_of(object) == the_torch->text;
}

PyObject* way(PyObject*, PyObject* tensors, PyObject*) {
  return PyLong_FromLong(long(way_of(tensors)));
}

PyObject* all_finite(PyObject*, PyObject* args, PyObject*) {
  for (ssize_t i = 0; i < PyTuple_Size(args); ++i) {
    PyObject* const object = PyTuple_GetItem(args, i);
    if (is_option(object)) continue;
    const OptionalTensor tensor = dense_tensor(object);
    if (tensor && dtype_code(*tensor) == aoti_torch_dtype_int32()) continue;
    const std::optional<bool> verdict = tensor ? is_finite(*tensor) : std::nullopt;
    if (verdict != true) return verdict ? py::shared(the_torch->no) : declined();
  }
  return py::shared(the_torch->yes);
}

// Whether a kernel on these may take long enough for other threads to want Python's lock.
bool are_large(const OptionalTensor* tensors, int count) {
  return std::any_of(tensors, tensors + count, [](const auto& x) { return x && x->numel() > 64; });
}

// `run`, which a profile shows as it would the dispatcher's op.
bool run_visibly(int64_t request, const OptionalTensor* inputs, OptionalTensor* outputs) {
  struct Record {
    AtenRecordFunctionHandle handle = nullptr;
    ~Record() { aoti_record_function_end(handle); }
  } record;
  char name[64] = "torch_linalg_ext.";
  std::strncat(name, kernel_of(request).name, sizeof name - std::strlen(name) - 1);
  TORCH_ERROR_CODE_CHECK(aoti_record_function_start(name, nullptr, nullptr, 0, &record.handle));
  return run(request, inputs, outputs);
}

PyObject* launch(PyObject*, PyObject* args, PyObject*) {
  const ssize_t count = PyTuple_Size(args) - 2;
  if (count < 1 || count > kMaxOperands) return declined();
  int overflow;
  const int64_t request = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(args, 0), &overflow);
  const int64_t wanted = PyLong_AsLongLongAndOverflow(PyTuple_GetItem(args, 1), &overflow);
  OptionalTensor inputs[kMaxOperands], outputs[kMaxOperands];
  for (int i = 0; i < count; ++i) {
    PyObject* const object = PyTuple_GetItem(args, 2 + i);
    if (object == the_torch->none) continue;
    if (!(inputs[i] = dense_tensor(object)) || !inputs[i]->is_cpu()) return declined();
  }
  {
    const py::Unlocked unlocked(are_large(inputs, int(count)));
    run_visibly(request, inputs, outputs);
  }
  if (!outputs[0]) return py::shared(the_torch->none);
  return to_python(outputs, int(std::clamp<int64_t>(wanted, 0, kMaxOperands))).release();
}

// Whether codes are all zero, or values all finite.
bool is_clean(const Tensor& output) {
  if (dtype_code(output) != aoti_torch_dtype_int32()) return is_finite(output) == true;
  const int32_t* const codes = static_cast<const int32_t*>(output.const_data_ptr());
  return std::all_of(codes, codes + output.numel(), [](int32_t code) { return code == 0; });
}

// Runs the steps, whose outputs join the values. Each names a request, whether a failure stops it,
// the place of a value that must then be clean, how many outputs it has, and the places of its
// inputs.
bool run_steps(const int64_t*& word, Values& values) {
  const py::Unlocked unlocked(are_large(values.at, values.count));
  for (int64_t steps = *word++; steps > 0; --steps) {
    const int64_t request = *word++, stops = *word++, checked = *word++, outputs = *word++,
                  count = *word++;
    OptionalTensor inputs[kMaxOperands];
    for (int i = 0; i < count; ++i, ++word) {
      if (*word >= 0) inputs[i] = values.at[*word];
    }
    const bool failed = run_visibly(request, inputs, values.at + values.count);
    values.count += outputs;
    if ((failed && stops) || (checked >= 0 && !is_clean(*values.at[checked]))) return false;
  }
  return true;
}

// The result that the steps give, or null.
PyObject* result_of(PyObject* steps, Values& values) try {
  const int64_t* word = reinterpret_cast<const int64_t*>(py::checked(PyBytes_AsString(steps)));
  if (!run_steps(word, values)) return nullptr;
  const int64_t is_tuple = *word++, count = *word++;
  OptionalTensor results[kMaxOperands];
  for (int i = 0; i < count; ++i) {
    if (word[i] >= 0) results[i] = std::move(values.at[word[i]]);
  }
  py::Object tuple = to_python(results, int(count));
  return is_tuple ? tuple.release() : py::shared(PyTuple_GetItem(tuple, 0));
} catch (const std::exception&) {
  return nullptr;  // Python's way meets the same error, and explains it
}

PyObject* replay(PyObject*, PyObject* args, PyObject*) {
  PyObject* const tensors = py::checked(PyTuple_GetItem(args, 1));
  Values values;
  for (ssize_t i = 0; i < PyTuple_Size(tensors); ++i) {
    if (!values.add(PyTuple_GetItem(tensors, i))) return declined();
  }
  PyObject* const result = result_of(PyTuple_GetItem(args, 0), values);
  return result ? result : declined();
}

// `self` is (find, first, circumstances).
PyObject* recall(PyObject* self, PyObject* args, PyObject* keywords) {
  Description call;
  const py::Object key = call.of(PyTuple_GetItem(self, 2), args, keywords)
                             ? call.key()
                             : py::Object(py::shared(the_torch->none));
  const py::Object found = py::call(PyTuple_GetItem(self, 0), key);
  if (found == the_torch->none) {
    return py::call(PyTuple_GetItem(self, 1), key, args, keywords ? keywords : the_torch->none)
        .release();
  }
  PyObject* const steps = py::checked(PyTuple_GetItem(found, 0));
  PyObject* const result = steps == the_torch->none ? nullptr : result_of(steps, call.values);
  if (!result) return PyObject_Call(PyTuple_GetItem(found, 1), args, keywords);
  PyObject* const finish = PyTuple_GetItem(found, 2);
  return finish == the_torch->none ? result : PyObject_Call(finish, py::Object(result), nullptr);
}

// No C++ exception may reach Python. For one that is not Python's own the function declines, so
// that the dispatcher's way raises it.
template <PyObject* (*kFunction)(PyObject*, PyObject*, PyObject*)>
PyObject* guarded(PyObject* self, PyObject* args, PyObject* keywords) {
  try {
    return kFunction(self, args, keywords);
  } catch (const py::Raised&) {
    return nullptr;
  } catch (const std::exception&) {
    return declined();
  }
}

PyObject* recalling(PyObject*, PyObject* self, PyObject*) {
  static PyMethodDef definition{"recall", guarded<recall>};
  return PyCFunction_NewEx(&definition, self, nullptr);
}

}  // namespace

// Takes what `Torch` holds, and returns a tuple of the functions. The caller holds Python's lock.
extern "C" __attribute__((visibility("default"))) PyObject* tle_connect(PyObject* names) {
  static PyMethodDef definitions[] = {
      {"way", guarded<way>},       {"launch", guarded<launch>},
      {"replay", guarded<replay>}, {"all_finite", guarded<all_finite>},
      {"recalling", recalling},    {"route_products", guarded<route_products>}};
  try {
    the_torch = new Torch(names);
    py::Object functions(PyTuple_New(std::size(definitions)));
    for (size_t i = 0; i < std::size(definitions); ++i) {
      PyObject* const function = PyCFunction_NewEx(&definitions[i], nullptr, nullptr);
      PyTuple_SetItem(functions, i, py::checked(function));
    }
    return functions.release();
  } catch (const py::Raised&) {
    return nullptr;
  }
}

}  // namespace tle
