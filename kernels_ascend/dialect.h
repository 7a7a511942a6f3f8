// One SIMT dialect for three compilers: bisheng (Ascend 950), nvcc and g++.
//
// A kernel is a struct of its arguments, with a type `Shared` for its block's shared memory and a method
// `run(task, shared)`, which all the threads of a block enter together. It must work for any block size.
// Device code uses no `double`, no standard library, no lambda and no writable global.
#pragma once

#include <stdint.h>

#if defined(SIMT_STAND_IN)  // the tests' dialects
#include SIMT_STAND_IN

#elif defined(SIMT_ASCEND)
#include "simt_api/asc_simt.h"
#define DEVICE __aicore__ inline
#define SIMT_SHARED __ubuf__
#define SIMT_BARRIER asc_syncthreads
using SimtStream = void*;

#elif defined(__CUDACC__)
#define DEVICE __device__ inline
#define SIMT_SHARED __shared__
#define SIMT_BARRIER __syncthreads
using SimtStream = cudaStream_t;

#else  // On the host, one thread stands for a block.
#include <math.h>
#define DEVICE inline
constexpr int thread_index() { return 0; }
constexpr int block_size() { return 1; }
inline void barrier() {}
#endif

#if defined(SIMT_SHARED)
DEVICE int thread_index() { return threadIdx.x; }
DEVICE int block_size() { return blockDim.x; }
DEVICE void barrier() { SIMT_BARRIER(); }
#endif

namespace yolojax {

constexpr int kThreads = 256;  // in a device's block
constexpr int kMaxBlocks = 65535;

struct Nothing {};

// One block's share of the tasks.
template <class Kernel>
DEVICE void run_tasks(const Kernel& kernel, int64_t tasks, int block, int blocks,
                      typename Kernel::Shared& shared) {
  static_assert(sizeof(shared) <= 48 * 1024, "CUDA allows 48 KB of static shared memory, the 950 more");
  for (int64_t task = block; task < tasks; task += blocks) {
    kernel.run(task, shared);
    barrier();  // the next task reuses the shared memory
  }
}

#if defined(SIMT_SHARED)
template <class Kernel>
__global__ __launch_bounds__(kThreads) void enter(Kernel kernel, int64_t tasks) {
  SIMT_SHARED typename Kernel::Shared shared;
  run_tasks(kernel, tasks, blockIdx.x, gridDim.x, shared);
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t tasks, void* stream) {
  const uint32_t blocks = tasks < kMaxBlocks ? tasks : kMaxBlocks;
  enter<Kernel><<<blocks, kThreads, 0, static_cast<SimtStream>(stream)>>>(kernel, tasks);
}

#elif !defined(SIMT_STAND_IN)
template <class Kernel>
void launch(const Kernel& kernel, int64_t tasks, void* /*stream*/) {
  typename Kernel::Shared shared;
  run_tasks(kernel, tasks, 0, 1, shared);
}
#endif

}  // namespace yolojax
