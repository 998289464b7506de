/* Four GPUs that compute nothing, in place of the CUDA, cuBLAS and NCCL libraries.
 *
 * Device memory is host pages that stay untouched, and small copies work. Launches and copies are counted.
 * null_gpu.py makes every other function return success. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

#define GIVES(name, type, value) \
  int name(type *out) { return *out = (type)(value), 0; }
#define GIVES_HANDLE(name) GIVES(name, void *, malloc(64))

static __thread int current;

GIVES(cudaGetDeviceCount, int, 4)
GIVES(cudaGetDevice, int, current)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cudaEventCreateWithFlags)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cublasCreate_v2)
GIVES_HANDLE(cublasLtCreate)
GIVES_HANDLE(cublasLtMatmulDescCreate)
GIVES_HANDLE(cublasLtMatmulPreferenceCreate)
GIVES_HANDLE(cublasLtMatrixLayoutCreate)

int cudaSetDevice(int device) { return current = device, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  char *major = getenv("NULL_GPU_MAJOR"); /* the compute capability */
  *out = (struct cudaDeviceProp){
      .name = "null", .major = major ? atoi(major) : 8,
      .totalGlobalMem = 80UL << 30, .l2CacheSize = 40 << 20, .warpSize = 32,
      .multiProcessorCount = 108, .maxBlocksPerMultiProcessor = 32, .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsPerBlock = 1024, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 65535, 65535},
      .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 163 << 10, .sharedMemPerMultiprocessor = 164 << 10,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536};
  return 0;
}

int cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int device) {
  return *out = which == cudaDevAttrMaxGridDimX ? 0x7fffffff : which == cudaDevAttrWarpSize ? 32 : 1024, 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out, void *kernel) {
  *out = (struct cudaFuncAttributes){.binaryVersion = 80, .ptxVersion = 80, .maxThreadsPerBlock = 1024};
  return 0;
}

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(char *name, void **out, unsigned version, long flags, int *status) {
  *out = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  return status ? *status = 0 : 0;
}

/* A page before each allocation holds its size. */
enum { PAGE = 4096, LARGEST_COPY = 1 << 20 };
int cudaMalloc(char **out, size_t size) {
  size_t *pages = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  return *pages = PAGE + size, *out = (char *)pages + PAGE, 0;
}
int cudaFree(char *memory) { return memory ? munmap(memory - PAGE, *(size_t *)(memory - PAGE)) : 0; }
int cudaHostAlloc(char **out, size_t size) { return cudaMalloc(out, size); }
int cudaMemGetInfo(size_t *spare, size_t *total) { return *spare = *total = 80UL << 30, 0; }

long null_gpu_launches;
static int launched(void) { return __atomic_add_fetch(&null_gpu_launches, 1, __ATOMIC_RELAXED), 0; }
#define LAUNCHES(name) \
  int name() { return launched(); }
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cudaLaunchCooperativeKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
int cudaMemcpy(void *to, void *from, size_t size) { return memmove(to, from, size > LARGEST_COPY ? 0 : size), launched(); }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void *to, int byte, size_t size) { return memset(to, byte, size > LARGEST_COPY ? 0 : size), launched(); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out) { return memset(out, 0, sizeof *out), 0; }

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *op, void *a, void *b, void *c, void *d, void *wishes, int most, void *out, int *found) {
  return *found = 1, 0;
}

/* A communicator is its number of ranks. */
int ncclCommInitRankConfig(int **out, int ranks) { return *(*out = malloc(sizeof(int))) = ranks, 0; }
int ncclCommSplit(int *parent, int color, int key, int **out) { return out ? *out = parent, 0 : 0; }
int ncclCommCount(int *communicator, int *out) { return *out = *communicator, 0; }
int ncclCommGetAsyncError(int *communicator, int *out) { return *out = 0; }
