// What _cuda/library.py calls to make a kernel ready. These are C functions rather than ops, so
// that no tracer or mode sees them. Each returns 0, or the driver's error code, or -1 for another
// error.
#include "bindings/ops.h"
#include "bindings/plan.h"
#include "launcher/context.h"
#include "launcher/platform.h"
#include "launcher/recipes.h"
#include "launcher/trial.h"

#define TLE_EXPORT extern "C" __attribute__((visibility("default")))

namespace tle {
namespace {

thread_local std::string text;

template <class Body>
int guarded(Body body) {
  try {
    text.clear();
    body();
    return 0;
  } catch (const std::exception& error) {
    text = error.what();
    const auto* const from_driver = dynamic_cast<const cu::Error*>(&error);
    return from_driver ? from_driver->result : -1;
  }
}

Functions numbered(int64_t main, int64_t redo) {
  return {&function_numbered(main), redo ? &function_numbered(redo) : nullptr};
}

}  // namespace

// The message of this thread's last error, or the result of tle_recipes.
TLE_EXPORT const char* tle_text() { return text.c_str(); }

TLE_EXPORT int tle_gpu_of(int device_index, int64_t* device) {
  return guarded([&] { *device = gpu_of(device_index); });
}

TLE_EXPORT int tle_capability(int device, int64_t* capability) {
  return guarded([&] {
    current_stream(device);  // throws if torch has none to give
    *capability = 10 * device_attribute(device, cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                  device_attribute(device, cu::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  });
}

// A line for each recipe that a call needs; none if the plan leaves it to ATen.
TLE_EXPORT int tle_recipes(int64_t request, int dtype, int64_t m, int64_t n, int64_t k,
                           int64_t batch) {
  return guarded([&] {
    const Plan plan(request, dtype, m, n, k, batch);
    const auto add = [&](Problem p) {
      const Layout layout = plan.typed.layout(p);
      text +=
          recipe_of(kernel_of(request).name, dtype, p, layout, plan.typed.choose(p, layout)) + "\n";
    };
    if (!plan.scheme) return;
    add(plan.problem);
    if (plan.groups > 0) add({plan.problem.m, plan.problem.n, kMaxColumns, plan.problem.flags});
  });
}

TLE_EXPORT int tle_load(const void* image, const char* name, int device, int64_t* number) {
  return guarded([&] { *number = load_function(image, name, device); });
}

// Runs a kernel on `count` row-major problems in the host's memory. There is a buffer for each
// operand, empty for an output that the options leave out, and then one for `info`.
TLE_EXPORT int tle_try_out(int64_t main, int64_t redo, int64_t request, int dtype, int m, int n,
                           int k, int count, const Buffer* buffers) {
  return guarded([&] {
    const Plan plan(request | int64_t(1) << kInsistBit, dtype, m, n, k, count);
    const Layout& layout = plan.layout;
    const Functions functions = numbered(main, redo);
    try_on_copies(functions.main->device, {buffers, buffers + layout.count + 1},
                  [&](void* const* copies, void* stream) {
                    Launch launch{plan.problem,
                                  layout,
                                  {1, {count}, count},
                                  {},
                                  static_cast<int32_t*>(copies[layout.count])};
                    for (int i = 0; i < layout.count; ++i) {
                      const Operand& a = layout.operands[i];
                      launch.tensors[i] = {copies[i], {a.words()}, a.cols * a.parts, a.parts};
                    }
                    start(functions, plan.typed.choose(plan.problem, layout), launch, stream);
                  });
  });
}

TLE_EXPORT int tle_provide(const char* recipe, int64_t main, int64_t redo) {
  return guarded([&] { provide(recipe, numbered(main, redo)); });
}

}  // namespace tle
