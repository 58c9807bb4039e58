// Chooses how a GPU's threads run a problem. The emulator makes the same choice.
#pragma once

#include <algorithm>

#include "core/launch.h"
#include "cuda/by_team.h"
#include "cuda/tuning.h"

namespace tle {

inline constexpr int kMaxTeamBytes = 64 * 1024;  // the shared memory of a block on Turing
inline constexpr int kLeastLockstep = 8;

enum class Scheme { kThread, kLockstep, kTeam };
inline constexpr const char* kSchemeNames[] = {"thread", "lockstep", "team"};

// The threads that have `words` of shared memory in common, and take some matrices at a time.
struct Group {
  int threads = 0, matrices = 1, words = 0;

  int team_size() const { return threads / matrices; }
};

struct Choice {
  Scheme scheme;
  Group group;
  Group redo = {};  // if it has threads, these teams then redo any bidiagonal matrix
  int word_bytes = 0;
};

// What the choice needs to know of a kernel for one dtype.
struct Aptitude {
  int word_bytes, thread_words, lockstep_max;
  bool has_columns, redoes_bidiagonal;
};

inline Choice choose(Aptitude kernel, Problem p, const Layout& layout) {
  const int team_size = cuda_team_size(p.longer()), extent = std::max(p.longer(), p.k);
  const Group team{team_size, 1, team_words(layout.words, team_size)};
  Choice choice{Scheme::kTeam, team, {}, kernel.word_bytes};
  if (p.shorter() == 0 || (kernel.has_columns && p.k == 0)) return choice;

  int most = 0;
  for (const Operand& a : layout.operands) most = std::max(most, staged_words(a));
  if (layout.words <= kernel.thread_words && p.shorter() <= kMostThreadSide && extent <= kWarp &&
      most <= (kMostThreadOperand | 1)) {
    choice.scheme = Scheme::kThread, choice.group = {kWarp, kWarp, kWarp * most};
  } else if (extent <= kernel.lockstep_max) {
    const int size = std::max(kLeastLockstep, cuda_team_size(extent)), teams = kWarp / size;
    choice.scheme = Scheme::kLockstep;
    choice.group = {kWarp, teams, teams * team_words(layout.words, size)};
  } else {
    return choice;
  }
  // The smallest matrices keep Jacobi's results, as on the CPU.
  const bool is_small =
      choice.scheme == Scheme::kThread && (p.shorter() <= 3 || p.longer() <= kJacobiSvdMax);
  if (kernel.redoes_bidiagonal && p.shorter() > 1 && !is_small) choice.redo = team;
  return choice;
}

template <template <class> class Kernel, class T>
Choice choose(Problem p, const Layout& layout) {
  using K = Kernel<T>;
  constexpr int word_bytes = sizeof(Real<T>),
                words = cuda_thread_words(K::family, word_bytes, is_complex<T>);
  static_assert(words <= kMostThreadWords);
  return choose(
      {word_bytes, words, lockstep_max<K>, K::signature.has_columns, redoes_bidiagonal<K>}, p,
      layout);
}

// CompiledKernel::Typed::scheme.
template <template <class> class Kernel, class T>
const char* scheme_name(Problem p, const Layout& layout) {
  const Choice choice = choose<Kernel, T>(p, layout);
  const bool fits = choice.group.words * choice.word_bytes <= kMaxTeamBytes;
  return fits ? kSchemeNames[int(choice.scheme)] : nullptr;
}

}  // namespace tle
