#include "launcher/driver.h"

#include "launcher/platform.h"

namespace tle::cu {

const Api& api() {
  static const Api functions = [] {
    Api found;
#define TLE_FIND(name, suffix, ...) \
  found.name##suffix = reinterpret_cast<Result (*)(__VA_ARGS__)>(driver_symbol(#name #suffix));
    TLE_DRIVER_FUNCTIONS(TLE_FIND)
#undef TLE_FIND
    if (const Result result = found.cuInit(0)) {
      throw Error(result, "cuInit gave CUDA error " + std::to_string(result));
    }
    return found;
  }();
  return functions;
}

void check(Result result, const char* name) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  api().cuGetErrorString(result, &text);
  throw Error(result, std::string(name) + " gave CUDA error " + std::to_string(result) + ": " +
                          (text ? text : "unknown"));
}

}  // namespace tle::cu
