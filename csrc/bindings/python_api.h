// The part of CPython's stable ABI, as of 3.10, that direct calls need. Neither Python's headers
// nor the layout of its objects is involved.
#pragma once

#include <sys/types.h>

#include <string>
#include <utility>

extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* args, PyObject* keywords);
  int flags = 3;  // METH_VARARGS | METH_KEYWORDS
  const char* doc = nullptr;
};

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_Clear();
void PyErr_SetInterrupt();
extern PyObject* PyExc_KeyboardInterrupt;
PyObject* PyObject_Str(PyObject*);
ssize_t PyList_Size(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyObject_Type(PyObject*);
int PyObject_IsTrue(PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
PyObject* PyObject_GetAttrString(PyObject*, const char* name);
PyObject* PyObject_Call(PyObject*, PyObject* args, PyObject* keywords);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyTuple_New(ssize_t);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);       // borrowed
int PyTuple_SetItem(PyObject*, ssize_t, PyObject*);  // takes the reference
PyObject* PySequence_Tuple(PyObject*);
int PyDict_Next(PyObject*, ssize_t* position, PyObject** key, PyObject** value);  // borrowed
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
char* PyBytes_AsString(PyObject*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, ssize_t* size);
PyObject* PyLong_FromLong(long);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
double PyFloat_AsDouble(PyObject*);
PyObject* PyCapsule_New(void*, const char* name, void (*destructor)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
}

namespace tle::py {

struct Raised {};  // Python's error indicator is set

template <class T>
T* checked(T* pointer) {
  if (!pointer) throw Raised();
  return pointer;
}

// Owns one reference.
class Object {
 public:
  explicit Object(PyObject* fresh) : object_(checked(fresh)) {}
  Object(Object&& other) : object_(other.release()) {}
  ~Object() { Py_DecRef(object_); }

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

inline PyObject* shared(PyObject* object) { return Py_IncRef(object), object; }

inline PyObject* type_of(PyObject* object) { return Object(PyObject_Type(object)); }  // borrowed

inline bool is_true(PyObject* object) {
  const int truth = PyObject_IsTrue(object);
  if (truth < 0) throw Raised();
  return truth;
}

template <class... Objects>
Object call(PyObject* function, const Objects&... args) {
  return Object(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(args)..., nullptr));
}

// Clears Python's error and returns its message. Ctrl-C is signalled again, so that it is not lost.
inline std::string take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject* const text = PyObject_Str(value);
  const char* const letters = text ? PyUnicode_AsUTF8AndSize(text, nullptr) : nullptr;
  const std::string message = letters ? letters : "";
  PyErr_Clear();
  if (type == PyExc_KeyboardInterrupt) PyErr_SetInterrupt();
  for (PyObject* object : {type, value, traceback, text}) Py_DecRef(object);
  return message;
}

// Lets this thread run Python while it lives.
class Locked {
 public:
  Locked() : state_(PyGILState_Ensure()) {}
  Locked(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  int state_;
};

// Lets other threads run Python while it lives.
class Unlocked {
 public:
  explicit Unlocked(bool is_worth_it) : state_(is_worth_it ? PyEval_SaveThread() : nullptr) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() noexcept(false) {  // at exit, Python ends a daemon thread from here
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  void* state_;
};

}  // namespace tle::py
