// What a thread must set up around its calls of the driver.
#pragma once

#include "launcher/driver.h"

namespace tle {

// Makes a context of a GPU current while it lives. The thread may have none yet, as autograd's may
// not, or be on another GPU.
class OnDevice {
 public:
  explicit OnDevice(int ordinal);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

 private:
  bool pushed_ = false;
};

// Lets this thread load code, allocate, and wait for a stream of its own, while any thread captures
// a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { TLE_DRIVER(cuThreadExchangeStreamCaptureMode, &mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cu::api().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = cu::CU_STREAM_CAPTURE_MODE_RELAXED;
};

int device_attribute(int ordinal, int attribute);

}  // namespace tle
