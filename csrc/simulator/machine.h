// What a kernel that the host's compiler has built (device.h) and the simulator know of each other.
#pragma once

namespace tle::simulator {

struct Dim3 {
  unsigned x, y, z;
};

inline constexpr int kMostSharedBytes =
    64 * 1024;                            // in a block, as on the oldest GPU that we support
inline constexpr int kGuardBytes = 4096;  // after that, where a stray write shows

enum class Meeting { kSyncThreads, kSyncWarp, kShuffle, kVote };

// What the threads that met have brought, by lane. `lanes` leaves out those that had exited.
struct Offers {
  unsigned long long values[32];
  unsigned lanes;
};

// The state of the thread that is running.
struct Machine {
  Dim3 thread, block, block_size, grid_size;
  // Waits for the lanes of `mask` in this warp, or with kSyncThreads for the block.
  const Offers* (*meet)(Meeting meeting, unsigned mask, unsigned long long value);
  void (*fault)(const char* message);
};

// A module has one for each kernel, under the name tle_kernel_<its name>.
struct Kernel {
  void (*run)(const void* argument);
  // Gives the module its machine, and returns its dynamic shared memory.
  void* (*attach)(const Machine* machine);
  int argument_bytes, most_threads, capability;
};

}  // namespace tle::simulator
