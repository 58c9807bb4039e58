#include "simulator/grid.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "emulator/fiber.h"

namespace tle::simulator {
namespace {

constexpr int kWarp = 32;

struct Thread {
  enum State { kReady, kWaiting, kExited } state;
  Meeting meeting;
  unsigned mask;
  unsigned long long value;
  Offers offers;
  Fiber fiber;
};

std::deque<Thread> threads;
Machine machine;
const Kernel* kernel;
const void* argument;
std::string failure;

Thread& current() { return threads[machine.thread.x]; }

void fault(const char* message) {
  failure = message;
  current().state = Thread::kExited;
  current().fiber.yield();
}

const Offers* meet(Meeting meeting, unsigned mask, unsigned long long value) {
  if (meeting != Meeting::kSyncThreads && !(mask >> machine.thread.x % kWarp & 1)) {
    fault("a thread is not in the mask that it gave");
  }
  Thread& self = current();
  self.state = Thread::kWaiting, self.meeting = meeting, self.mask = mask, self.value = value;
  self.fiber.yield();
  return &self.offers;
}

void thread_main() {
  kernel->run(argument);
  current().state = Thread::kExited;
  current().fiber.yield();
}

// If all the lanes that one waits for have come, gives them their offers and lets them go on.
bool release(int first, int count, const Thread& waiter) {
  if (waiter.state != Thread::kWaiting || waiter.meeting == Meeting::kSyncThreads) return false;
  Offers offers{};
  for (int lane = 0; lane < count; ++lane) {
    const Thread& other = threads[first + lane];
    if (!(waiter.mask >> lane & 1) || other.state == Thread::kExited) continue;
    if (other.state != Thread::kWaiting || other.meeting != waiter.meeting ||
        other.mask != waiter.mask)
      return false;
    offers.values[lane] = other.value;
    offers.lanes |= 1u << lane;
  }
  for (int lane = 0; lane < count; ++lane) {
    if (!(offers.lanes >> lane & 1)) continue;
    threads[first + lane].offers = offers;
    threads[first + lane].state = Thread::kReady;
  }
  return true;
}

void run_warp(int first, int count, bool reversed) {
  for (bool released = true; released;) {
    for (int turn = 0; turn < count; ++turn) {
      machine.thread.x = first + (reversed ? count - 1 - turn : turn);
      if (current().state == Thread::kReady) current().fiber.resume(thread_main);
    }
    released = false;
    for (int lane = 0; lane < count; ++lane)
      released |= release(first, count, threads[first + lane]);
  }
}

void run_block(int size, bool reversed) {
  const auto begin = threads.begin(), end = begin + size;
  std::for_each(begin, end,
                [](Thread& thread) { thread.state = Thread::kReady, thread.fiber.restart(); });
  const int warps = (size + kWarp - 1) / kWarp;
  for (bool waiting = true; waiting && failure.empty();) {
    for (int turn = 0; turn < warps; ++turn) {
      const int first = (reversed ? warps - 1 - turn : turn) * kWarp;
      run_warp(first, std::min(kWarp, size - first), reversed);
    }
    waiting = false;
    std::for_each(begin, end, [&](Thread& thread) {
      if (thread.state != Thread::kWaiting) return;
      if (thread.meeting != Meeting::kSyncThreads)
        failure = "a warp's threads wait for each other in different places";
      thread.state = Thread::kReady, waiting = true;
    });
  }
}

}  // namespace

std::string run_grid(const Module& module, const Kernel& given, unsigned blocks, unsigned size,
                     unsigned dynamic_bytes, const void* given_argument) {
  kernel = &given, argument = given_argument, failure = "";
  machine = {{0, 0, 0}, {0, 0, 0}, {size, 1, 1}, {blocks, 1, 1}, meet, fault};
  while (threads.size() < size) threads.emplace_back();
  const char* const guard = static_cast<char*>(kernel->attach(&machine)) + dynamic_bytes;
  void* shared = nullptr;
  dlinfo(module.handle, RTLD_DI_TLS_DATA, &shared);
  for (; machine.block.x < blocks && failure.empty(); ++machine.block.x) {
    std::memset(shared, -1, module.shared_bytes);
    run_block(size, machine.block.x % 2);
    if (std::count(guard, guard + kGuardBytes, char(-1)) != kGuardBytes) {
      failure = "a block wrote beyond its shared memory";
    }
  }
  return failure;
}

}  // namespace tle::simulator
