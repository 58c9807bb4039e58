// The functions of shared libraries that we do not link against.
//
// Linking against libcuda or libtorch_cuda would need them to compile. Loading the latter globally
// would also publish the BLAS and LAPACK inside torch, in place of those of any later library.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tle {

inline void* symbol_in(const char* library, const char* name, int mode = 0) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL | mode);
  void* const address = handle ? dlsym(handle, name) : nullptr;
  if (!address) throw std::runtime_error(std::string(name) + " was not found in " + library);
  return address;
}

// In a library that torch has loaded already.
template <class Function>
Function* torch_function(const char* library, const char* name) {
  return reinterpret_cast<Function*>(symbol_in(library, name, RTLD_NOLOAD));
}

}  // namespace tle
