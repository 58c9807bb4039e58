// Runs a few kernels, under each of the GPU's drivers, on matrices whose results are known.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <stdexcept>
#include <string>

#include "core/launch.h"

// What Python calls before a device's first kernel. It returns why the kernels must not run there,
// and what to do about it; or nothing.
extern "C" __attribute__((visibility("default"))) const char* torch_linalg_ext_probe(int device);

namespace tle {

// The matrices are multiples of the second difference, tridiag(-1, 2, -1).
class SelfCheck {
 public:
  static constexpr int kWords = 4096;

  float* device;  // kWords of the memory that the kernels use
  Executor executor;
  // Copies kWords between the host and that memory, after the kernels that have been started.
  std::function<void(float* target, const float* source)> copy;

  std::string run() const {
    for (const int n : {3, 12, 20}) {
      const double angle = std::acos(-1.0) / (n + 1);
      const auto value = [&](int k) { return 2 - 2 * std::cos((k + 1) * angle); };
      const auto vector = [&](int i, int k) {
        return std::sqrt(2.0 / (n + 1)) * std::abs(std::sin((i + 1) * (k + 1) * angle));
      };
      const Known solve = [](int, int, int, double scale) { return 1 / scale; };
      const Known inv = [&](int, int i, int j, double scale) {
        return (std::min(i, j) + 1) * (n - std::max(i, j)) / (scale * (n + 1));
      };
      const Known eigh = [&](int output, int i, int j, double scale) {
        return output == 0 ? scale * value(i) : vector(i, j);
      };
      const Known svd = [&](int output, int i, int j, double scale) {
        return output == 1 ? scale * value(n - 1 - i) : vector(i, j);
      };
      for (const auto& [name, known] :
           {std::pair{"solve", solve}, {"inv", inv}, {"eigh", eigh}, {"svd", svd}}) {
        if (agrees(name, n, known)) continue;
        return std::string("our ") + name + " gave a wrong result for a " + std::to_string(n) +
               "x" + std::to_string(n) +
               " matrix; please report that, with the GPU's name and nvcc's version";
      }
    }
    return "";
  }

 private:
  static constexpr int kBatch = 3;

  // The modulus of an output's entry.
  using Known = std::function<double(int output, int i, int j, double scale)>;

  bool agrees(const std::string& name, int n, const Known& known) const {
    const auto& kernels = compiled_kernels();
    const auto kernel = std::find_if(kernels.begin(), kernels.end(),
                                     [&](const CompiledKernel& k) { return k.name == name; });
    if (kernel == kernels.end()) throw std::runtime_error("the library has no " + name);
    const Signature& signature = kernel->signature;
    int flags = 0;
    for (const Signature::Entry& entry : signature.entries) flags |= entry.needs;
    const Problem problem{n, n, signature.has_columns ? 1 : 0, flags};
    Launch launch{problem, kernel->typed[0].layout(problem), {1, {kBatch}, kBatch}};
    const Layout& layout = launch.layout;

    // A failed matrix is NaN, as is whatever a kernel does not write.
    std::vector<float> host(kWords, Limits<float>::nan);
    const auto for_each_entry = [&](int first, int last, auto visit) {
      for (int operand = first; operand < last; ++operand) {
        const Operand& a = layout.operands[operand];
        const auto start = static_cast<float*>(launch.tensors[operand].data) - device;
        for (int e = 0; e < kBatch * a.words(); ++e) {
          visit(host.at(start + e), operand - first, e / a.cols % a.rows, e % a.cols,
                1.0 + e / a.words());
        }
      }
    };
    for (int operand = 0, start = 0; operand < layout.count; ++operand) {
      const Operand& a = layout.operands[operand];
      launch.tensors[operand] = {device + start, {a.words()}, a.cols, 1};
      start += kBatch * a.words();
    }
    for_each_entry(0, layout.inputs, [&](float& x, int input, int i, int j, double scale) {
      const double row_sum = i == 0 || i == n - 1;
      x = float(input > 0 ? row_sum : i == j ? 2 * scale : std::abs(i - j) == 1 ? -scale : 0);
    });
    copy(device, host.data());
    kernel->typed[0].run(launch, executor);
    copy(host.data(), device);

    bool right = true;
    for_each_entry(layout.inputs, layout.count,
                   [&](float x, int output, int i, int j, double scale) {
                     right = right && std::abs(std::abs(x) - known(output, i, j, scale)) < 1e-3;
                   });
    return right;
  }
};

}  // namespace tle
