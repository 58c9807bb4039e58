// Runs the CPU's kernels with no torch, so that a build for another processor can be checked under
// an emulator (tools/check_arm.py).
//
// Each request on standard input is a line, "kernel dtype m n k flags count given", and then the
// bytes of the inputs whose bit is set in `given`, row by row. The bytes of the outputs, and of
// `info`, go to standard output.
#include <algorithm>
#include <iostream>
#include <string>

#include "core/launch.h"

namespace tle {

std::vector<CompiledKernel>& compiled_kernels() {
  static std::vector<CompiledKernel> kernels;
  return kernels;
}

static void answer(const CompiledKernel& kernel, int dtype, Problem problem, int count, int given) {
  std::vector<int32_t> info(count);
  Launch launch{problem, kernel.typed[dtype].layout(problem), {1, {count}, count}, {}, info.data()};
  const Layout& layout = launch.layout;
  std::vector<char> data[kMaxOperands];
  for (int i = 0; i < layout.count; ++i) {
    const Operand& a = layout.operands[i];
    if (i < layout.inputs ? !(given >> i & 1) : !a.wanted) continue;
    data[i].resize(size_t(count) * a.words() * (a.integer || dtype % 2 == 0 ? 4 : 8));
    if (i < layout.inputs) std::cin.read(data[i].data(), data[i].size());
    launch.tensors[i] = {data[i].data(), {a.words()}, a.cols * a.parts, a.parts};
  }
  const Executor serial{
      [](int64_t count, int64_t, Executor::Task task, void* context) { task(0, count, context); }};
  kernel.typed[dtype].run(launch, serial);
  for (int i = layout.inputs; i < layout.count; ++i)
    std::cout.write(data[i].data(), data[i].size());
  if (kernel.signature.returns_info)
    std::cout.write(reinterpret_cast<const char*>(info.data()), count * sizeof(int32_t));
}

}  // namespace tle

int main() {
  const auto& kernels = tle::compiled_kernels();
  std::string name;
  tle::Problem p;
  for (int dtype, count, given;
       std::cin >> name >> dtype >> p.m >> p.n >> p.k >> p.flags >> count >> given;) {
    std::cin.ignore();  // the end of the line
    const auto kernel = std::find_if(kernels.begin(), kernels.end(),
                                     [&](const auto& known) { return known.name == name; });
    if (kernel == kernels.end()) {
      std::cerr << "There is no kernel " << name << ".\n";
      return 1;
    }
    tle::answer(*kernel, dtype, p, count, given);
  }
}
