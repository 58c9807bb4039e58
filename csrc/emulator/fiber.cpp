// A fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "emulator/fiber.h"

#include <sys/mman.h>

#include <new>

namespace tle {

constexpr size_t kStackBytes = 1 << 20, kGuardBytes = 64 << 10;

// Calls a function that never returns, on the stack that ends at `top`.
[[noreturn]] static void start_on_stack(char* top, void (*function)()) {
#if defined(__x86_64__)
  asm volatile("mov %0, %%rsp\n\tcall *%1" : : "r"(top), "r"(function) : "memory");
#elif defined(__aarch64__)
  asm volatile("mov sp, %0\n\tblr %1" : : "r"(top), "r"(function) : "memory", "x30");
#else
#error "The emulator runs on x86-64 and arm64 only"
#endif
  __builtin_unreachable();
}

Fiber::Fiber()
    : stack_(
          mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
  static thread_local unsigned made = 0;
  top_ = static_cast<char*>(stack_) + kStackBytes - made++ % 32 * 1152;  // on different cache sets
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

// _longjmp makes no system call.
void Fiber::resume(void (*main)()) {
  if (_setjmp(caller_)) return;
  if (started_) _longjmp(own_, 1);
  started_ = true;
  start_on_stack(top_, main);
}

void Fiber::yield() {
  if (!_setjmp(own_)) _longjmp(caller_, 1);
}

}  // namespace tle
