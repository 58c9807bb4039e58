// Whether a team keeps its matrix in a GPU's registers, which only constants can index. Such a team
// takes Jacobi's methods at every size: a solo one those of this folder, and the others those of
// cuda/schemes.
#pragma once

#include "core/team.h"

namespace tle {

template <class Team>
inline constexpr bool in_registers = false;

}  // namespace tle
