// Reads a tape from words, in the order in which `load` takes them. A list starts with its length.
#include <algorithm>
#include <stdexcept>
#include <string>

#include "bindings/ops.h"
#include "bindings/plan.h"
#include "tape/instructions.h"
#include "tape/tape.h"

namespace tle::tape {
namespace {

constexpr int kMaxRegisters = 1 << 20, kMaxRank = 64, kMaxExtent = 1024;
constexpr int kMaxLength = 1 << 28;

struct Named {
  std::string_view name;
  int operands;
};
#define TLE_NAMED(name, operands, _) {#name, operands},
constexpr Named kElementwise[] = {TLE_ELEMENTWISE(TLE_NAMED)};

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("torch_linalg_ext: invalid tape: ") + what);
}

class Reader {
 public:
  Reader(const int64_t* words, int64_t count) : next_(words), end_(words + count) {}

  Tape read() {
    tape_.wide = flag();
    tape_.registers = number(1, kMaxRegisters, "too many registers");
    tape_.status = index();
    for (int left = length(); left > 0; --left) read_input();
    for (int left = length(); left > 0; --left) read_output();
    for (int left = length(); left > 0; --left) {
      tape_.constants.push_back({index(), reinterpret<double>(word())});
    }
    for (int left = length(); left > 0; --left) read_site();
    read_code(tape_.setup);
    tape_.cycles = 0;
    read_code(tape_.body);
    require(next_ == end_, "words follow its end");
    return std::move(tape_);
  }

 private:
  int64_t word() {
    require(next_ != end_, "it is cut short");
    return *next_++;
  }
  int number(int least, int most, const char* what) {
    const int64_t value = word();
    require(least <= value && value <= most, what);
    return int(value);
  }
  bool flag() { return number(0, 1, "a flag is neither 0 nor 1"); }
  int length() { return number(0, kMaxLength, "a length is out of range"); }
  int index() { return number(0, tape_.registers - 1, "a register is out of range"); }

  void read_input() {
    const int first = index();
    tape_.inputs.push_back(
        {first, number(0, tape_.registers - first, "an input is out of range"), flag(), flag()});
  }

  void read_output() {
    Output output{index(), 0, flag(), flag(), {}};
    int64_t words = output.complex ? 2 : 1;
    for (int rank = number(0, kMaxRank, "an output has too many dimensions"); rank > 0; --rank) {
      output.shape.push_back(number(0, kMaxRegisters, "an output is out of range"));
      words = std::min<int64_t>(words * output.shape.back(), kMaxRegisters + 1);
    }
    require(words <= tape_.registers - output.first, "an output is out of range");
    output.words = int(words);
    tape_.outputs.push_back(output);
  }

  // The request, whether it is complex, then for each input whether it is given, and its shape.
  void read_site() {
    const int64_t request = word();
    const CompiledKernel& kernel = kernel_of(request);
    const int dtype = tape_.wide + 2 * flag();
    int sizes[3] = {-1, -1, 0};  // m, n and k
    int given[kMaxOperands] = {}, shapes[kMaxOperands][2] = {};
    for (int i = 0; i < kernel.signature.inputs; ++i) {
      const Signature::Entry& entry = kernel.signature.entries[i];
      given[i] = flag();
      for (int d = 0; given[i] && d < entry.rank; ++d) {
        shapes[i][d] = number(0, kMaxExtent, "an operand is too large");
        if (const char letter = entry.dims[d])
          sizes[std::string_view("mnk").find(letter)] = shapes[i][d];
      }
    }
    require(sizes[1] >= 0, "no operand gives the size of a problem");
    const Plan plan(request, dtype, sizes[0] < 0 ? sizes[1] : sizes[0], sizes[1], sizes[2], 1);
    require(plan.scheme && plan.typed.routine, "no kernel takes one of its calls");

    Site site{nullptr, plan.problem, {}, {}, {}, {}};
    site.problem.k = sizes[2];  // all columns at once
    site.routine = plan.typed.routine(site.problem);
    const Layout layout = plan.typed.layout(site.problem);
    for (int i = 0; i < layout.count; ++i) {
      const Operand& a = layout.operands[i];
      if (!a.wanted) continue;
      require(!given[i] || ((a.rank < 1 || shapes[i][0] == a.rows) &&
                            (a.rank < 2 || shapes[i][1] == a.cols)),
              "an operand has the wrong shape");
      auto& slots = i >= layout.inputs ? site.outputs : given[i] ? site.inputs : site.zeros;
      for (int e = 0; e < a.words(); ++e) {
        slots.push_back(a.slot(e / a.parts / a.cols, e / a.parts % a.cols, e % a.parts));
      }
      site.spoils.resize(site.outputs.size(), !a.integer);
    }
    tape_.workspace = std::max(tape_.workspace, layout.words);
    tape_.sites.push_back(site);
  }

  void read_code(std::vector<int32_t>& code) {
    const auto keep = [&](int value) { return code.emplace_back(value); };
    while (keep(number(0, op_end, "an instruction is unknown")) != op_end) {
      const int opcode = code.back();
      int64_t registers;
      if (opcode < op_call) {
        registers = 1 + kElementwise[opcode].operands;
      } else if (opcode == op_call) {
        const Site& site =
            tape_.sites[keep(number(0, int(tape_.sites.size()) - 1, "no such site"))];
        registers = keep(length());
        require(size_t(registers) == site.inputs.size() + site.outputs.size() + 1,
                "a call has the wrong number of registers");
        tape_.cycles += 100 + registers * site.problem.n;
      } else {
        const int r = (opcode - op_products) / kMaxCols + 1,
                  c = (opcode - op_products) % kMaxCols + 1;
        registers =
            1 + 2 * r * c + int64_t(keep(number(0, kMaxRegisters, "a sum is too long"))) * (r + c);
      }
      tape_.cycles += registers;
      while (registers-- > 0) keep(index());
    }
  }

  const int64_t *next_, *end_;
  Tape tape_;
};

}  // namespace

Tape load(const int64_t* words, int64_t count) { return Reader(words, count).read(); }

int find_instruction(std::string_view name) {
  for (int opcode = 0; opcode < op_call; ++opcode) {
    if (kElementwise[opcode].name == name) return opcode;
  }
  return name == "call" ? op_call : name == "products" ? op_products : name == "end" ? op_end : -1;
}

}  // namespace tle::tape
