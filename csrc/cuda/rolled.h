// The first include of a plain team's kernel. Its matrix is in shared memory, which any index can
// address, and its sizes are too large to unroll. So its loops stay rolled, but for those of the
// headers here, which keep small blocks in registers and are left to the compiler.
#pragma once

#include "core/scalar.h"

#undef TLE_UNROLL
#define TLE_UNROLL
#include "algorithms/product.h"
#include "algorithms/substitution.h"
#include "cuda/by_team.h"

#undef TLE_UNROLL
#define TLE_UNROLL TLE_ROLLED
