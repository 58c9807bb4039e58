// One kernel for the GPU. The build compiles this file once for each header in csrc/kernels, which
// it names in TLE_KERNEL_HEADER, TLE_KERNEL and TLE_KERNEL_NAME.
#include "cuda/drivers.h"
#include "cuda/warp.h"
#include TLE_KERNEL_HEADER

namespace tle {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kFreeSharedBytes = 48 * 1024;  // what a block may use without asking

template <class Runner>
__global__ void __launch_bounds__(kBlockThreads)
    thread_kernel(const __grid_constant__ Launch launch) {
  constexpr int words = Runner::staging_words();
  __shared__ typename Runner::S staging[kBlockThreads / kWarp][words];
  const int warp = threadIdx.x / kWarp;
  for (int64_t first = int64_t(blockIdx.x) * kBlockThreads + warp * kWarp;
       first < launch.batch.count; first += int64_t(gridDim.x) * kBlockThreads) {
    Runner::run(WarpTeam(kWarp), staging[warp], launch, first);
  }
}

template <template <class> class Kernel, class T>
__global__ void __launch_bounds__(kBlockThreads)
    team_kernel(const __grid_constant__ Launch launch, int team_size, int words) {
  extern __shared__ double shared[];
  const int teams = blockDim.x / team_size, team = threadIdx.x / team_size;
  Real<T>* const workspace = reinterpret_cast<Real<T>*>(shared) + team * words;
  for (int64_t index = int64_t(blockIdx.x) * teams + team; index < launch.batch.count;
       index += int64_t(gridDim.x) * teams) {
    run_by_team<Kernel, T>(WarpTeam(team_size), workspace, launch, index);
  }
}

struct Cuda {
  template <class Runner>
  static void by_thread(const Launch& launch, const Executor& executor) {
    thread_kernel<Runner><<<blocks_for(launch.batch.count, kBlockThreads), kBlockThreads, 0,
                            cudaStream_t(executor.stream)>>>(launch);
    check_cuda(cudaGetLastError());
  }

  template <template <class> class Kernel, class T>
  static void by_team(int team_size, const Launch& launch, const Executor& executor) {
    // Teams that share a warp start a team's width of banks apart.
    const int words = (launch.layout.words + kWarp - 1) / kWarp * kWarp + team_size;
    const int team_bytes = words * int(sizeof(Real<T>));
    int teams = kBlockThreads / team_size;
    while (teams > 1 && teams * team_bytes > kFreeSharedBytes / 2) teams /= 2;
    if (team_bytes > kFreeSharedBytes) {
      // Always the same limit, so that concurrent launches cannot lower it for each other. Every
      // supported GPU has this much, and every shape that the kernels own fits.
      check_cuda(cudaFuncSetAttribute(team_kernel<Kernel, T>,
                                      cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxTeamBytes));
    }
    team_kernel<Kernel, T>
        <<<blocks_for(launch.batch.count, teams), teams * team_size, teams * team_bytes,
           cudaStream_t(executor.stream)>>>(launch, team_size, words);
    check_cuda(cudaGetLastError());
  }
};

const Registration<TLE_KERNEL, GpuDriver<Cuda>::Of> registration(TLE_KERNEL_NAME);

}  // namespace
}  // namespace tle
