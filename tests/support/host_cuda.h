// Just enough of CUDA to run a fused kernel's own source on the host.
// A block's threads are coroutines that take turns, and hand over at each barrier or shuffle.
#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, contexts[1024];
static unsigned running;

template <class T> T rsqrt(T x) { return 1 / sqrt(x); }

static void __syncthreads() { swapcontext(&contexts[running], &scheduler); }

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  static T offered[1024];
  offered[running] = x;
  __syncthreads();
  x = offered[running ^ distance];
  __syncthreads();
  return x;
}

#define HOST_LAUNCHER(kernel) \
  static const Args *arguments; \
  static bool finished[1024]; \
  static void thread() { kernel(*arguments), finished[running] = true; } \
  extern "C" void launch(const Args *given, unsigned blocks, unsigned x, unsigned y) { \
    const unsigned STACK = 1 << 15; \
    char *stacks = (char *)malloc(x * y * STACK); \
    arguments = given, blockDim = {x, y}; \
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) { \
      for (unsigned k = 0; k < x * y; ++k) { \
        getcontext(&contexts[k]); \
        contexts[k].uc_stack = {stacks + k * STACK, 0, STACK}, contexts[k].uc_link = &scheduler; \
        makecontext(&contexts[k], thread, 0), finished[k] = false; \
      } \
      for (unsigned left = x * y; left;) \
        for (running = 0; running < x * y; ++running) \
          if (!finished[running]) { \
            threadIdx = {running % x, running / x}; \
            swapcontext(&scheduler, &contexts[running]); \
            left -= finished[running]; \
          } \
    } \
    free(stacks); \
  }
