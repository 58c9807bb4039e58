// launcher/platform.h for CPU tensors, over the stand-in for the driver that is in this library.
#include "launcher/platform.h"

#include <cstdint>

#include "launcher/symbols.h"
#include "simulator/controls.h"

namespace tle {

using simulator::tle_simulator_controls;

void* driver_symbol(const char* name) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(driver_symbol), &own);
  return symbol_in(own.dli_fname, name);
}

int gpu_of(int) { return tle_simulator_controls.device; }

void* current_stream(int device) {
  const intptr_t stream = tle_simulator_controls.stream;
  return reinterpret_cast<void*>(stream ? device * simulator::kStreamsPerDevice + stream : 0);
}

}  // namespace tle
