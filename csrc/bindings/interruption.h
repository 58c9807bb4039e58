// Lets Ctrl-C end a long run. Python handles a signal only between its own instructions, so while
// one of these lives, SIGINT also sets a flag. Only the main thread may make an enabled one: that
// is where Python sets its handlers, and where it raises KeyboardInterrupt.
#pragma once

#include <signal.h>

#include <atomic>

namespace tle {

class Interruption {
 public:
  explicit Interruption(bool enabled) {
    if (!enabled || sigaction(SIGINT, nullptr, &previous_) != 0) return;
    if (previous_.sa_flags & SA_SIGINFO || previous_.sa_handler == SIG_DFL ||
        previous_.sa_handler == SIG_IGN)
      return;
    struct sigaction action = previous_;
    action.sa_handler = [](int number) {
      previous_.sa_handler(number);
      raised_ = true;
    };
    raised_ = false;
    installed_ = sigaction(SIGINT, &action, nullptr) == 0;
  }
  Interruption(const Interruption&) = delete;
  ~Interruption() {
    if (installed_) sigaction(SIGINT, &previous_, nullptr);
  }

  const std::atomic<bool>& flag() const { return installed_ ? raised_ : never_; }

 private:
  static inline struct sigaction previous_;
  static inline std::atomic<bool> raised_ = false, never_ = false;
  bool installed_ = false;
};

}  // namespace tle
