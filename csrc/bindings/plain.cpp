#include "bindings/plain.h"

#include <algorithm>
#include <cstring>

namespace tle {

const Torch* the_torch = nullptr;

Torch::Torch(PyObject* names) {
#define TLE_FIELD(name) name = py::checked(PyObject_GetAttrString(names, #name))
  TLE_FIELD(none), TLE_FIELD(yes), TLE_FIELD(no), TLE_FIELD(not_implemented), TLE_FIELD(tensor);
  TLE_FIELD(parameter), TLE_FIELD(integer), TLE_FIELD(real), TLE_FIELD(text), TLE_FIELD(tuple);
  TLE_FIELD(list), TLE_FIELD(dtype), TLE_FIELD(key_set), TLE_FIELD(is_subclass_like);
  TLE_FIELD(is_conj), TLE_FIELD(is_neg), TLE_FIELD(handle_of);
  TLE_FIELD(tensors_of), TLE_FIELD(watchers), TLE_FIELD(onlookers), TLE_FIELD(forward_ad);
  TLE_FIELD(no_level), TLE_FIELD(is_forward_grad_enabled), TLE_FIELD(is_nested);
  TLE_FIELD(requires_grad), TLE_FIELD(level), TLE_FIELD(is_inference_mode_enabled);
#undef TLE_FIELD
}

namespace {

template <class... Objects>
bool holds(PyObject* test, const Objects&... args) {
  return py::call(test, args...) == the_torch->yes;
}

bool has(PyObject* object, PyObject* attribute) {
  return py::Object(PyObject_GetAttr(object, attribute)) == the_torch->yes;
}

bool has_plain_type(PyObject* object) {
  PyObject* const type = py::type_of(object);
  return type == the_torch->tensor || type == the_torch->parameter;
}

bool is_plain(PyObject* object) {
  return has_plain_type(object) && !holds(the_torch->is_subclass_like, object);
}

bool is_recorded(PyObject* tensor) {
  return aoti_torch_grad_mode_is_enabled() && has(tensor, the_torch->requires_grad) &&
         !holds(the_torch->is_inference_mode_enabled);
}

bool is_watched() {
  const py::Object level(PyObject_GetAttr(the_torch->forward_ad, the_torch->level));
  if (level != the_torch->no_level && holds(the_torch->is_forward_grad_enabled)) return true;
  for (ssize_t i = PyTuple_Size(the_torch->watchers); i-- > 0;) {
    if (holds(PyTuple_GetItem(the_torch->watchers, i))) return true;
  }
  return false;
}

}  // namespace

Way way_of(PyObject* tensors) {
  if (is_watched()) return Way::kWatched;
  Way way = Way::kDirect;
  for (ssize_t i = PyTuple_Size(tensors); i-- > 0;) {
    PyObject* const object = PyTuple_GetItem(tensors, i);
    if (object == the_torch->none) continue;
    if (!is_plain(object)) return Way::kWatched;
    if (way == Way::kDirect && is_recorded(object)) way = Way::kRecorded;
  }
  return way;
}

Tensor tensor_of(PyObject* object) {
  const py::Object capsule = py::call(the_torch->handle_of, object);
  return Tensor(static_cast<AtenTensorHandle>(py::checked(PyCapsule_GetPointer(capsule, nullptr))));
}

OptionalTensor dense_tensor(PyObject* object) {
  if (!is_plain(object) || has(object, the_torch->is_nested) || holds(the_torch->is_neg, object))
    return {};
  Tensor tensor = tensor_of(object);
  int32_t layout;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  return layout == aoti_torch_layout_strided() ? OptionalTensor(std::move(tensor)) : std::nullopt;
}

static bool is_conjugated(PyObject* object, const Tensor& tensor) {
  return dtype_index(tensor) >= 2 && holds(the_torch->is_conj, object);
}

py::Object to_python(const OptionalTensor* tensors, int count) {
  const auto is_there = [](const OptionalTensor& tensor) { return tensor.has_value(); };
  const py::Object capsules(PyTuple_New(std::count_if(tensors, tensors + count, is_there)));
  for (int i = 0, next = 0; i < count; ++i) {
    if (!tensors[i]) continue;
    AtenTensorHandle handle;  // `tensors_of` deletes it
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensors[i]->get(), &handle));
    PyTuple_SetItem(capsules, next++, py::checked(PyCapsule_New(handle, nullptr, nullptr)));
  }
  py::Object present(PySequence_Tuple(py::call(the_torch->tensors_of, capsules)));
  if (PyTuple_Size(present) == count) return present;
  py::Object all(PyTuple_New(count));
  for (int i = 0, next = 0; i < count; ++i) {
    PyObject* const item = tensors[i] ? PyTuple_GetItem(present, next++) : the_torch->none;
    PyTuple_SetItem(all, i, py::shared(item));
  }
  return all;
}

bool Description::of(PyObject* circumstances, PyObject* args, PyObject* keywords) try {
  if (py::is_true(the_torch->onlookers) || is_watched()) return false;
  int64_t state = 0;
  for (ssize_t i = PyTuple_Size(circumstances); i-- > 0;)
    state = 2 * state + holds(PyTuple_GetItem(circumstances, i));
  const ssize_t positional = PyTuple_Size(args);
  add(state), add(positional);
  for (ssize_t i = 0; i < positional; ++i) {
    if (!add_argument(PyTuple_GetItem(args, i))) return false;
  }
  PyObject *name, *value;
  for (ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &name, &value);) {
    if (!add_option(name) || !add_argument(value)) return false;
  }
  return true;
} catch (const std::exception&) {
  return false;
}

bool Description::add_argument(PyObject* object) {
  return has_plain_type(object) ? add_tensor(object) : add_option(object);
}

// Each argument starts with the address of an object that lives for good, and which tells how the
// rest is to be read. So different calls have different words.
bool Description::add_option(PyObject* object) {
  const Torch& known = *the_torch;
  PyObject* const type = py::type_of(object);
  if (object == known.none || object == known.yes || object == known.no || type == known.dtype)
    return add(intptr_t(object));
  if (!add(intptr_t(type))) return false;
  if (type == known.key_set) return true;  // the dispatcher's, which is only handed on
  if (type == known.integer) {
    int overflow;
    return add(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
  }
  if (type == known.real) {
    const double value = PyFloat_AsDouble(object);
    int64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return add(bits);
  }
  if (type == known.text) {
    ssize_t length;
    const char* const text = py::checked(PyUnicode_AsUTF8AndSize(object, &length));
    bool fits = add(length);
    for (ssize_t at = 0; fits && at < length; at += 8) {
      int64_t word = 0;
      std::memcpy(&word, text + at, std::min<ssize_t>(8, length - at));
      fits = add(word);
    }
    return fits;
  }
  if (type != known.tuple && type != known.list) return false;
  const py::Object items(PySequence_Tuple(object));
  bool fits = add(PyTuple_Size(items));
  for (ssize_t i = 0; fits && i < PyTuple_Size(items); ++i)
    fits = add_option(PyTuple_GetItem(items, i));
  return fits;
}

bool Description::add_tensor(PyObject* object) {
  if (!values.add(object)) return false;
  const OptionalTensor& tensor = values.at[values.count - 1];
  int32_t device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor->get(), &device));
  if (device != aoti_torch_device_type_cpu() && device != aoti_torch_device_type_cuda())
    return false;
  const auto sizes = tensor->sizes(), strides = tensor->strides();
  const int64_t bits = 2 * is_conjugated(object, *tensor) + is_recorded(object);
  const int64_t index = device == aoti_torch_device_type_cpu() ? -1 : tensor->get_device_index();
  bool fits = add(intptr_t(the_torch->tensor)) &&
              add(((sizes.size() * 65536 + index + 1) * 256 + dtype_code(*tensor)) * 4 + bits);
  for (size_t d = 0; fits && d < sizes.size(); ++d) fits = add(sizes[d]) && add(strides[d]);
  return fits;
}

}  // namespace tle
