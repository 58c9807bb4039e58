// Reads a tape from words, in the order in which `load` takes them. A list starts with its length.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/ops.h"
#include "bindings/plan.h"
#include "tape/instructions.h"
#include "tape/tape.h"

namespace tle::tape {
namespace {

constexpr int kMaxRegisters = 1 << 20, kMaxRank = 64, kMaxExtent = 1024, kMaxSignals = 31;
constexpr int kMaxLength = 1 << 28;
constexpr int64_t kMaxWords = int64_t(1) << 40;
constexpr double kLikelySteps = 64;  // of a loop, for the estimate of a tape's cost

// In the order of the opcodes. In `kinds`, r stands for `real`.
struct Named {
  std::string_view name, kinds;
  char real = 0;
};
#define TLE_TWIN(name, kinds, _) {#name "_float", kinds, 'f'}, {#name "_double", kinds, 'd'},
#define TLE_SINGLE(name, kinds, _) {#name, kinds},
// clang-format off
constexpr Named kNamed[] = {
    TLE_TWINS(TLE_TWIN) TLE_SINGLES(TLE_SINGLE) TLE_TWIN(hold, "rr", ) {"hold_bool", "bb"},
    {"call"}, {"load"}, {"store"}, {"add"}, {"clear"}, {"loop"}, {"repeat"}, {"products"}};
// clang-format on
static_assert(std::size(kNamed) == op_products + 1);

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("torch_linalg_ext: invalid tape: ") + what);
}

class Reader {
 public:
  Reader(const int64_t* words, int64_t count) : next_(words), end_(words + count) {}

  Tape read() {
    tape_.registers = number(1, kMaxRegisters, "too many registers");
    tape_.most_planes = number(1, 4, "too many planes");
    for (int left = tape_.inputs = length(); left > 0; --left) read_buffer();
    for (int left = tape_.outputs = length(); left > 0; --left) read_buffer();
    for (int left = length(); left > 0; --left) {
      read_buffer();
      require(tape_.buffers.back().type <= Type::kInt64, "scratch has a narrow type");
    }
    for (int left = number(0, kMaxSignals, "too many signals"); left > 0; --left)
      tape_.signals.push_back(index(1));
    for (int left = length(); left > 0; --left) {
      const Type held = type();
      tape_.constants.push_back(
          {index(held == Type::kBool ? 1 : registers_for(held)), held, word()});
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
  int index(int width) { return number(0, tape_.registers - width, "a register is out of range"); }
  Type type() { return Type(number(0, int(Type::kBool), "a type is unknown")); }

  void read_buffer() {
    Buffer buffer{type(), flag(), flag(), number(-1, kMaxRegisters, "a buffer is out of range"),
                  flag()};
    buffer.words = buffer.complex ? 2 : 1;
    for (int rank = number(0, kMaxRank, "a buffer has too many dimensions"); rank > 0; --rank) {
      const int64_t size = buffer.shape.emplace_back(word());
      require(size >= 0 && (size == 0 || buffer.words <= kMaxWords / size),
              "a buffer is too large");
      buffer.words *= size;
    }
    require(is_real(buffer.type) || (buffer.first < 0 && !buffer.complex), "a buffer is not real");
    require(buffer.first < 0 ||
                buffer.words * registers_for(buffer.type) <= tape_.registers - buffer.first,
            "a buffer is out of range");
    tape_.buffers.push_back(buffer);
  }

  // The request, whether it is double and complex, then for each input whether it is given, and its
  // shape.
  void read_site() {
    const int64_t request = word();
    const CompiledKernel& kernel = kernel_of(request);
    const bool wide = flag();
    const int dtype = wide + 2 * flag();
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

    Site site{nullptr, wide, plan.problem, {}, {}, {}, {}};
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
    code_ = &code;
    std::vector<std::pair<size_t, double>> loops;  // where each starts, and the cycles before it
    for (int opcode; (opcode = keep(number(0, op_end, "an instruction is unknown"))) != op_end;) {
      const size_t start = code.size() - 1;
      if (opcode < op_call) {
        for (char kind : kNamed[opcode].kinds) {
          if (kind == 'r') kind = kNamed[opcode].real;
          keep_registers(1, kind == 'd' || kind == 'i' ? 2 : 1);
        }
      } else if (opcode == op_call) {
        read_call();
      } else if (opcode < op_loop) {
        read_access(opcode);
      } else if (opcode < op_products) {
        keep_registers(1, 2), keep_registers(2, 1), keep(length());
        if (opcode == op_loop) {
          loops.push_back({start, std::exchange(tape_.cycles, 0)});
          continue;
        }
        const int steps = keep(number(1, INT32_MAX, "a loop has no steps"));
        require(!loops.empty(), "a loop has no start");
        const auto [first, cycles] = loops.back();
        require(first + code[first + 4] == code.size() && first + 5 + code[start + 4] == start,
                "a loop jumps astray");
        tape_.cycles = cycles + tape_.cycles * std::min<double>(steps, kLikelySteps);
        loops.pop_back();
      } else {
        const int variant = (opcode - op_products) / kTileShapes;
        const int r = (opcode - op_products) % kTileShapes / kMaxCols + 1,
                  c = (opcode - op_products) % kMaxCols + 1;
        const int64_t terms = keep(number(0, kMaxRegisters, "a sum is too long"));
        keep_registers(1 + 2 * r * c + terms * (r + c), 1 + variant % 2);
      }
    }
    require(loops.empty(), "a loop has no end");
  }

  void read_call() {
    const Site& site = tape_.sites[keep(number(0, int(tape_.sites.size()) - 1, "no such site"))];
    const int64_t registers = keep(length());
    require(size_t(registers) == site.inputs.size() + site.outputs.size() + 1,
            "a call has the wrong number of registers");
    tape_.cycles += 100 + registers * site.problem.n;
    keep_registers(registers, 1 + site.wide);
  }

  void read_access(int opcode) {
    const int64_t value = opcode == op_clear ? 0 : keep(index(1));
    const int place = keep(number(0, int(tape_.buffers.size()) - 1, "no such buffer"));
    Buffer& buffer = tape_.buffers[place];
    const bool is_input = place < tape_.inputs, is_output = tape_.is_output(place);
    require(buffer.words > 0, "a buffer is empty");
    require(opcode == op_load ? !is_output : !is_input && !(is_output && opcode == op_clear),
            "a buffer is used the wrong way");
    require(code_ == &tape_.body || (!is_output && (buffer.shared || !is_input)),
            "the setup uses an item's tensor");
    buffer.addressed = true;
    if (opcode == op_clear) return;
    require(value + registers_for(buffer.type) <= tape_.registers, "a register is out of range");
    for (int i = 0; i < 2; ++i) keep(number(INT32_MIN, INT32_MAX, "an address is out of range"));
    keep_registers(1, 2), keep(flag());
    tape_.cycles += 16;
  }

  int keep(int value) { return code_->emplace_back(value); }
  void keep_registers(int64_t count, int width) {
    tape_.cycles += count * width;
    while (count-- > 0) keep(index(width));
  }

  std::vector<int32_t>* code_ = nullptr;
  const int64_t *next_, *end_;
  Tape tape_;
};

}  // namespace

Tape load(const int64_t* words, int64_t count) { return Reader(words, count).read(); }

int find_instruction(std::string_view name) {
  for (int opcode = 0; opcode <= op_products; ++opcode) {
    if (kNamed[opcode].name == name) return opcode;
  }
  return name == "end" ? op_end : -1;
}

}  // namespace tle::tape
