// What the tests set in the simulator. _cuda/simulator.py has the same struct.
#pragma once

namespace tle::simulator {

struct Controls {
  int device;        // the GPU on which CPU tensors count as lying
  int stream;        // torch's current one there; 0 is the default stream
  bool skips;        // launches are checked, but do not run
  bool captures;     // those on torch's stream are kept for tle_simulator_replay instead
  bool records;      // calls are added to tle_simulator_calls
  char failing[64];  // the name of a function that fails,
  int failure;       // and its result
};

extern "C" __attribute__((visibility("default"))) Controls tle_simulator_controls;

// A stream's handle names its GPU. Torch's streams have numbers below this, and created ones this.
inline constexpr int kStreamsPerDevice = 1000, kFirstCreatedStream = 100;

}  // namespace tle::simulator
