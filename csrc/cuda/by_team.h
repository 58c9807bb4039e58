// The drivers that give each matrix a team of threads, and a workspace in shared memory.
#pragma once

#include "cuda/lockstep.h"
#include "cuda/sizes.h"
#include "cuda/tuning.h"
#include "cuda/words.h"

namespace tle {

// One member's entries of an operand, with neighbouring members on neighbouring addresses.
template <class Team>
struct Walk {
  int64_t at;  // in the tensor
  int slot;    // in the workspace
  int left;    // how many entries remain

  TLE_FN Walk(Team team, const Operand& a, const Strided& tensor) {
    // A line is a row or a column, whichever lies closer together.
    const bool columns = a.cols == 1 || (a.rows > 1 && tensor.row_stride < tensor.col_stride);
    const int lines = columns ? a.cols : a.rows;
    const int64_t along = columns ? tensor.row_stride : tensor.col_stride;
    const int64_t across = columns ? tensor.col_stride : tensor.row_stride;
    const int slot_along = columns ? a.row_stride : a.col_stride;
    const int slot_across = columns ? a.col_stride : a.row_stride;
    length_ = columns ? a.rows : a.cols;
    if constexpr (in_registers<Team>) {  // no line is longer than such a team
      team.warp.expect(length_ <= team.size);
      at = team.rank * along, slot = a.offset + team.rank * slot_along;
      left = team.rank < length_ ? lines : 0;
      step_ = across, slot_step_ = slot_across;
    } else {
      const unsigned divisor = length_ > 0 ? length_ : 1;
      const int line = team.rank / divisor, skipped = team.size / divisor;
      place_ = team.rank % divisor, place_step_ = team.size % divisor;
      at = line * across + place_ * along;
      slot = a.offset + line * slot_across + place_ * slot_along;
      left = unsigned(lines * length_ - team.rank + team.size - 1) / team.size;
      step_ = skipped * across + place_step_ * along;
      slot_step_ = skipped * slot_across + place_step_ * slot_along;
      wrap_ = across - length_ * along, slot_wrap_ = slot_across - length_ * slot_along;
    }
  }

  TLE_FN void advance() {
    at += step_, slot += slot_step_, --left;
    if constexpr (!in_registers<Team>) {
      place_ += place_step_;
      if (place_ >= length_) place_ -= length_, at += wrap_, slot += slot_wrap_;
    }
  }

 private:
  int64_t step_, wrap_ = 0;
  int length_, slot_step_, slot_wrap_ = 0, place_ = 0, place_step_ = 0;
};

template <class Team, class S>
TLE_FN void load_operand(Team team, S* workspace, Operand a, const Strided& tensor, int64_t start) {
  const Walk<Team> first(team, a, tensor);
  TLE_ROLLED for (int part = 0; part < a.parts; ++part) {
    Walk<Team> walk = first;
    // Imaginary parts are in the cache by now, so the slow way costs a conjugate little.
    if (a.integer || !tensor.data || (part && tensor.conjugate)) {
      TLE_ROLLED for (; walk.left > 0; walk.advance()) {
        workspace[walk.slot + part] = read_word<S>(a, tensor, start + walk.at + part, part);
      }
      continue;
    }
    const S* const source = static_cast<const S*>(tensor.data) + start + part;
    // A group's loads need no test, so they can all be in flight at once.
    const auto load_group = [&](auto count) {
      S words[count];
      int slots[count];
      TLE_UNROLL for (int i = 0; i < count; ++i, walk.advance()) {
        words[i] = source[walk.at];
        slots[i] = walk.slot + part;
      }
      TLE_UNROLL for (int i = 0; i < count; ++i) workspace[slots[i]] = words[i];
    };
    TLE_ROLLED while (walk.left >= 8) load_group(Width<8>());
    if (walk.left >= 4) load_group(Width<4>());
    TLE_ROLLED while (walk.left > 0) load_group(Width<1>());
  }
}

template <class Team, class S>
TLE_FN void store_operand(Team team, const S* workspace, Operand a, const Strided& tensor,
                          int64_t start, S info) {
  const int parts = a.parts;
  const bool integer = a.integer;
  void* const data = tensor.data;
  TLE_ROLLED for (Walk<Team> walk(team, a, tensor); walk.left > 0; walk.advance()) {
    if (integer) {
      static_cast<int32_t*>(data)[start + walk.at] = int32_t(workspace[walk.slot]);
    } else {
      S* const target = static_cast<S*>(data) + start + walk.at;
      target[0] = published(workspace[walk.slot], info);
      if (parts == 2) target[1] = published(workspace[walk.slot + 1], info);
    }
  }
}

// A team runs matrix `index`, with layout.words of shared memory as its workspace.
template <class Sized, class Team>
TLE_FN void run_by_team(Team team, typename Sized::S* workspace, const Launch& launch,
                        int64_t index, bool publishes = true) {
  for_each_operand<Sized, 0, Sized::kInputs>(
      launch, [&](Operand a, const Strided& tensor) TLE_INLINED {
        load_operand(team, workspace, a, tensor, tensor.offset(launch.batch, index));
      });
  team.sync();
  const auto info = Sized::run(team, workspace, Sized::problem(launch));
  if (publishes) {
    for_each_operand<Sized, Sized::kInputs, Sized::kOperands>(
        launch, [&](Operand a, const Strided& tensor) TLE_INLINED {
          if (!a.wanted || !tensor.data) return;
          store_operand(team, workspace, a, tensor, tensor.offset(launch.batch, index), info);
        });
    if (launch.info && team.leader()) launch.info[index] = int32_t(info);
  }
  team.sync();
}

// Whether the first input, made tall, is upper bidiagonal and not diagonal. It must be real and
// have two rows. A dense matrix costs one load.
template <class S, class Team>
TLE_FN bool is_bidiagonal(Team team, const Launch& launch, int64_t index) {
  const Problem p = launch.problem;
  const Strided& tensor = launch.tensors[0];
  const int64_t down = p.m < p.n ? tensor.col_stride : tensor.row_stride;
  const int64_t right = p.m < p.n ? tensor.row_stride : tensor.col_stride;
  const S* const a = matrix_data<S>(launch, 0, index);
  if (a[down] != 0) return false;
  S worst = 0;  // 1 for an entry above the diagonal, 2 for one outside the band
  TLE_ROLLED for (int i : team.share(0, p.longer())) {
    TLE_ROLLED for (int j = 0; j < p.shorter(); ++j) {
      if (j != i && a[i * down + j * right] != 0) worst = max(worst, S(j == i + 1 ? 1 : 2));
    }
  }
  return team.largest(worst) == 1;
}

// A team's share of shared memory. Teams of one warp start a team's width of banks apart.
constexpr int team_words(int workspace_words, int team_size) {
  return (workspace_words + kWarp - 1) / kWarp * kWarp + team_size;
}

// A warp runs a matrix in each of its Lockstep teams of N.
template <class Sized, int N>
struct ByLockstep {
  using S = typename Sized::S;
  static constexpr int kMatrices = kWarp / N;

  // Spare teams repeat the last matrix of the batch.
  template <class Warp>
  static TLE_FN void run(Warp warp, S* shared, const Launch& launch, int64_t first) {
    const int team = unsigned(warp.rank) / N;
    const bool spare = first + team >= launch.batch.count;
    run_by_team<Sized>(Lockstep<Warp, N>{warp}, shared + team * team_words(Sized::words(launch), N),
                       launch, spare ? launch.batch.count - 1 : first + team, !spare);
  }
};

}  // namespace tle
