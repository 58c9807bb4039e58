// One kernel for the GPU. The build compiles this file once for each header in csrc/kernels, which
// it names in TLE_KERNEL_HEADER, TLE_KERNEL and TLE_KERNEL_NAME.
#include "cuda/launches.h"
#include TLE_KERNEL_HEADER

namespace tle {
namespace {

const Registration<TLE_KERNEL, GpuDriver<Cuda>::Of> registration(TLE_KERNEL_NAME);

}  // namespace
}  // namespace tle
