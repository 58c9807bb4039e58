// A stack on which a GPU's thread runs on the host.
#pragma once

#include <setjmp.h>

namespace tle {

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;
  ~Fiber();

  // Runs the fiber until it yields. The first time it starts in `main`, which must never return.
  void resume(void (*main)());
  void yield();
  // Abandons what the fiber was doing.
  void restart() { started_ = false; }

 private:
  void* stack_;
  char* top_;
  bool started_ = false;
  jmp_buf own_, caller_;
};

}  // namespace tle
