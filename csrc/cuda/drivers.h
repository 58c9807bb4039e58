// The GPU's drivers and schemes. They use nothing of CUDA but a team or a warp and its shared
// memory, so the emulator runs this same source on the host.
#pragma once

#include "cuda/by_team.h"
#include "cuda/by_thread.h"
#include "cuda/schemes/cholesky.h"
#include "cuda/schemes/hermitian_jacobi.h"
#include "cuda/schemes/householder.h"
#include "cuda/schemes/lu.h"
#include "cuda/schemes/one_sided_jacobi.h"
