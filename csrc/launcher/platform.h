// All that differs between the GPU's library (platform.cpp) and the simulator.
#pragma once

namespace tle {

// A function of the driver. Throws if there is none.
void* driver_symbol(const char* name);

// The GPU of a tensor that has this device index.
int gpu_of(int device_index);

// Torch's current stream on a GPU, in this thread.
void* current_stream(int device);

}  // namespace tle
