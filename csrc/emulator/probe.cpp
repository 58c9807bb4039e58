// cuda/probe.cu on the host.
#include "cuda/self_check.h"

const char* torch_linalg_ext_probe(int) {
  using tle::SelfCheck;
  static thread_local std::string reason;
  std::vector<float> memory(SelfCheck::kWords);
  const auto copy = [](float* target, const float* source) {
    std::copy_n(source, SelfCheck::kWords, target);
  };
  try {
    reason = SelfCheck{memory.data(), {}, copy}.run();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  return reason.c_str();
}
