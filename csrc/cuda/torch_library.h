// The functions of one of torch's shared libraries, which torch has already loaded.
//
// Linking against libtorch_cuda would need a CUDA build of torch to compile. Loading it globally
// would also publish the BLAS and LAPACK inside torch, in place of those of any later library.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tle {

template <class Function>
Function* torch_function(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD);
  void* const address = handle ? dlsym(handle, name) : nullptr;
  if (!address)
    throw std::runtime_error(std::string(name) + " was not found in torch's " + library);
  return reinterpret_cast<Function*>(address);
}

}  // namespace tle
