#include "launcher/context.h"

#include <map>
#include <mutex>

namespace tle {
namespace {

cu::Device device_at(int ordinal) {
  cu::Device device;
  TLE_DRIVER(cuDeviceGet, &device, ordinal);
  return device;
}

// The context that torch uses. It is never released.
cu::Context primary_context(cu::Device device) {
  static std::mutex mutex;
  static std::map<cu::Device, cu::Context> contexts;
  const std::lock_guard lock(mutex);
  cu::Context& context = contexts[device];
  if (!context) TLE_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

}  // namespace

OnDevice::OnDevice(int ordinal) {
  const cu::Device wanted = device_at(ordinal);
  cu::Context context;
  TLE_DRIVER(cuCtxGetCurrent, &context);
  if (context) {
    cu::Device device;
    TLE_DRIVER(cuCtxGetDevice, &device);
    if (device == wanted) return;
  }
  TLE_DRIVER(cuCtxPushCurrent_v2, primary_context(wanted));
  pushed_ = true;
}

OnDevice::~OnDevice() {
  cu::Context popped;
  if (pushed_) cu::api().cuCtxPopCurrent_v2(&popped);
}

int device_attribute(int ordinal, int attribute) {
  int value;
  TLE_DRIVER(cuDeviceGetAttribute, &value, attribute, device_at(ordinal));
  return value;
}

}  // namespace tle
