// The team (core/team.h) of a GPU: an aligned group of 4 to 32 threads in one warp.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/team.h"

namespace tle {

// Its functions are compiled for the host too, because the algorithms are, but never run there.
struct WarpTeam {
  int rank, size;
  unsigned members;

  __device__ explicit WarpTeam(int team_size)
      : rank(threadIdx.x & (team_size - 1)),
        size(team_size),
        members((0xffffffffu >> (32 - team_size)) << ((threadIdx.x & 31) - rank)) {}

  TLE_FN Range share(int first, int last) const { return {first + rank, last, size}; }
  TLE_FN bool leader() const { return rank == 0; }

  TLE_FN void sync() const {
#ifdef __CUDA_ARCH__
    __syncwarp(members);
#endif
  }

  template <class S>
  TLE_FN S largest(S value) const {
#ifdef __CUDA_ARCH__
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = max_or_nan(value, __shfl_xor_sync(members, value, distance));
    }
#endif
    return value;
  }
};

struct CudaError : std::runtime_error {
  cudaError_t status;

  explicit CudaError(cudaError_t status)
      : runtime_error(std::string("torch_linalg_ext: CUDA error: ") + cudaGetErrorString(status)),
        status(status) {}
};

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw CudaError(status);
}

// Kernels stride over their grid, so a batch may need more blocks than a grid can have.
inline unsigned blocks_for(int64_t count, int per_block) {
  const int64_t blocks = (count + per_block - 1) / per_block;
  return unsigned(blocks < INT32_MAX ? blocks : INT32_MAX);
}

}  // namespace tle
