// A kernel's operands and options, stated once. Python reads the same text (_dispatch/kernel.py).
//
//   Signature{"(n,n), (n,k) -> (n,k), info", "upper unit", Split::kColumns}
//
// As in a NumPy gufunc, each operand lists its own dimensions, and the leading ones broadcast.
//
//   (m,n)  (n)  ()       a matrix, a vector, a number, of the kernel's dtype, as the first must be
//   real(n)  complex(n)  of that dtype's real or complex twin
//   int(n)               int32, which the workspace holds as real numbers
//   (n,n) ?vectors       an output that exists only with that option
//   info                 the last output, if the caller is to see the kernel's codes
//
// The letters m, n and k take their values from the inputs; m is n if no input has it. A dimension
// may also be a Python expression in those and the options: `min(m,n)`, `m if full else n`.
// Any input but the first may be None, which stands for zeros.
#pragma once

#include "core/standard.h"

namespace tle {

inline constexpr int kMaxOperands = 10, kMaxOptions = 8;

// With kColumns, the columns of the operands that end in k are independent problems. Any other
// output must not depend on them: it comes from the last group of columns.
enum class Split { kNone, kColumns };

struct Signature {
  struct Entry {
    int rank = 0;
    char dims[2] = {};  // 'm', 'n' or 'k'; 0 for an expression
    bool integer = false;
    int needs = 0;  // the flag of the option without which this output does not exist

    constexpr bool has_columns() const { return rank == 2 && dims[1] == 'k'; }
  };

  std::string_view text, options;
  Split split;
  Entry entries[kMaxOperands] = {};  // the inputs, then the outputs
  int inputs = 0, count = 0;
  bool returns_info = false, has_columns = false;

  constexpr Signature(std::string_view text, std::string_view options = "",
                      Split split = Split::kNone)
      : text(text), options(options), split(split) {
    size_t start = 0;
    for (size_t i = 0, depth = 0; i <= text.size(); ++i) {
      const char c = i < text.size() ? text[i] : ',';
      depth += (c == '(') - (c == ')');
      if (depth > 0 || (c != ',' && c != '-')) continue;
      add(trimmed(text.substr(start, i - start)));
      if (c == '-') inputs = count, ++i;
      start = i + 1;
    }
  }

  // The bit of Problem::flags that stands for an option. An unknown name does not compile.
  constexpr int flag(std::string_view name) const {
    std::string_view rest = options;
    for (int bit = 0; bit < kMaxOptions; ++bit) {
      if (rest.substr(0, rest.find(' ')) == name) return 1 << bit;
      rest = rest.substr(rest.find(' ') + 1);
    }
    return no_such_option();
  }

 private:
  static int no_such_option();

  static constexpr std::string_view trimmed(std::string_view word) {
    while (!word.empty() && word.front() == ' ') word = word.substr(1);
    return word;
  }

  constexpr void add(std::string_view operand) {
    if (operand == "info") {
      returns_info = true;
      return;
    }
    Entry& entry = entries[count++];
    entry.integer = operand.substr(0, 3) == "int";
    if (const size_t mark = operand.find('?'); mark != operand.npos) {
      entry.needs = flag(operand.substr(mark + 1));
    }
    for (size_t start = operand.find('(') + 1, i = start, depth = 1; depth > 0; ++i) {
      depth += (operand[i] == '(') - (operand[i] == ')');
      if (i == start || (depth > 0 && (depth > 1 || operand[i] != ','))) continue;
      const std::string_view dim = trimmed(operand.substr(start, i - start));
      entry.dims[entry.rank++] = dim == "m" || dim == "n" || dim == "k" ? dim[0] : 0;
      start = i + 1;
    }
    has_columns = has_columns || entry.dims[0] == 'k' || entry.dims[1] == 'k';
  }
};

}  // namespace tle
