// Whether a call from Python is plain: its tensors are ordinary ones, and no transform, tracer or
// mode watches it. Only such a call may skip the dispatcher.
#pragma once

#include <cstdint>

#include "bindings/ops.h"
#include "bindings/python_api.h"

namespace tle {

// What _dispatch/direct.py hands over, once. It says what each of them is.
struct Torch {
  explicit Torch(PyObject* names);

  PyObject *none, *yes, *no, *not_implemented;
  PyObject *tensor, *parameter, *integer, *real, *text, *tuple, *list, *dtype, *key_set;  // types
  PyObject *is_subclass_like, *is_conj, *is_neg, *handle_of, *tensors_of;
  PyObject *watchers, *onlookers, *forward_ad, *no_level, *is_forward_grad_enabled,
      *is_inference_mode_enabled;
  PyObject *is_nested, *requires_grad, *level;  // the names of attributes
};
extern const Torch* the_torch;

enum class Way { kWatched, kDirect, kRecorded };

// Of a tuple of tensors, among which None may stand.
Way way_of(PyObject* tensors);

Tensor tensor_of(PyObject* object);

// A plain tensor whose memory holds its values or their conjugates. Nothing for any other object.
OptionalTensor dense_tensor(PyObject* object);

// A tuple, which has None for each tensor that is absent.
py::Object to_python(const OptionalTensor* tensors, int count);

// The tensors of a call, and then the outputs of its kernels.
struct Values {
  static constexpr int kMost = 24;
  OptionalTensor at[kMost];
  int count = 0;

  // False if the object is no dense tensor, or there is no room.
  bool add(PyObject* object) { return count < kMost && (at[count++] = dense_tensor(object)); }
};

// All that a plain call's route to its kernels can depend on: its options, the metadata of its
// tensors, and the state of the thread.
class Description {
 public:
  // False if the call is not plain, or has an argument that cannot be described.
  // `circumstances` is a tuple of functions, whose truth is part of the description.
  bool of(PyObject* circumstances, PyObject* args, PyObject* keywords);

  py::Object key() const {
    return py::Object(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_), 8 * size_));
  }

  Values values;

 private:
  bool add(int64_t word) { return size_ < kMostWords && (words_[size_++] = word, true); }
  bool add_argument(PyObject* object);
  bool add_option(PyObject* object);
  bool add_tensor(PyObject* object);

  static constexpr int kMostWords = 128;
  int64_t words_[kMostWords];
  int size_ = 0;
};

PyObject* route_products(PyObject*, PyObject* args, PyObject*);  // routed_product.cpp

}  // namespace tle
