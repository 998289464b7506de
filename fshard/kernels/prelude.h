// What every generated kernel starts with. It includes no header, so that it compiles fast, and with NVRTC.
// ON_CUDA and ROWWISE are defined before it.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned short u16;
typedef unsigned char u8;

#if ON_CUDA
#define INLINE __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif

template <class To, class From> INLINE To bit_cast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

template <class T> INLINE T infinity() { return bit_cast<float>(0x7f800000u); }

// Half-precision values are stored as their bits, and computed with as floats.

INLINE float from_bfloat16(u16 bits) { return bit_cast<float>((unsigned)bits << 16); }

INLINE u16 to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  unsigned bits = bit_cast<unsigned>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

#if defined(__CUDA_ARCH__)
INLINE float from_float16(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE u16 to_float16(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#elif defined(__FLT16_MAX__)
INLINE float from_float16(u16 bits) { return bit_cast<_Float16>(bits); }
INLINE u16 to_float16(float x) { return bit_cast<u16>((_Float16)x); }
#endif

// SplitMix64's finalizer, as in ir/random.py.
INLINE u64 mix(u64 state) {
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ULL;
  return (state ^ state >> 27) * 0x94D049BB133111EBULL;
}
#define GAMMA 0x9E3779B97F4A7C15ULL

#if ON_CUDA

// N elements that one instruction loads or stores.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

// Combines the values of the threads that share a row: one warp, or a whole block.
template <bool largest, class T> INLINE T across_threads(T x) {
  for (int distance = 16; distance; distance >>= 1) {
    T other = __shfl_xor_sync(0xffffffffu, x, distance);
    x = largest ? (other > x ? other : x) : x + other;
  }
  if (blockDim.x > 32) {
    __shared__ T warps[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
    for (unsigned k = 1; k < blockDim.x / 32; ++k) x = largest ? (warps[k] > x ? warps[k] : x) : x + warps[k];
  }
  return x;
}

#if ROWWISE
#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(512) name(const Args a) { \
    unsigned row = blockIdx.x * blockDim.y + threadIdx.y; \
    if (row < a.tasks) along_row(a, row, threadIdx.x * a.piece, a.width, blockDim.x * a.piece); \
  }
#else
#define KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(512) name(const Args a) { \
    unsigned task = blockIdx.x * blockDim.x + threadIdx.x, pieces = a.pieces; \
    i64 first = task % pieces * a.piece; \
    if (task < a.tasks) along_row(a, task / pieces, first, first + a.piece, a.piece); \
  }
#endif

#else

#define KERNEL(name) \
  extern "C" void name(const Args *given) { \
    const Args a = *given; \
    const unsigned tasks = a.tasks, pieces = a.pieces; \
    _Pragma("omp parallel for num_threads(a.threads) firstprivate(a)") \
    for (unsigned task = 0; task < tasks; ++task) { \
      i64 first = task % pieces * a.piece, stop = first + a.piece; \
      along_row(a, task / pieces, first, stop < a.width ? stop : a.width, 1); \
    } \
  }

INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
INLINE double sqrt(double x) { return __builtin_sqrt(x); }
INLINE float fabs(float x) { return __builtin_fabsf(x); }
INLINE double fabs(double x) { return __builtin_fabs(x); }
INLINE float log(float x) { return __builtin_logf(x); }
template <class T> INLINE T rsqrt(T x) { return 1 / sqrt(x); }

// The C library's exp and tanh are calls, which would stop a loop from being vectorized.

INLINE float multiply_add(float a, float b, float c) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// 2^n e^r for |r| <= ln(2) / 2, with Taylor's series for e^r.
INLINE float exp(float x) {
  const float ROUNDER = 12582912.f;  // 1.5 * 2^23: a sum with it has an integer in its low bits
  bool vanishes = x < -104.f;        // not computed, because underflow is slow
  float y = vanishes ? 0.f : x > 89.f ? 89.f : x;
  float rounded = multiply_add(y, 1.44269504f, ROUNDER), whole = rounded - ROUNDER;
  float r = multiply_add(whole, -1.42860677e-6f, multiply_add(whole, -0.693145752f, y));
  float sum = multiply_add(r, 1.f / 5040, 1.f / 720);
  sum = multiply_add(multiply_add(sum, r, 1.f / 120), r, 1.f / 24);
  sum = multiply_add(multiply_add(sum, r, 1.f / 6), r, 0.5f);
  sum = multiply_add(multiply_add(sum, r, 1.f), r, 1.f);
  int n = (int)(bit_cast<unsigned>(rounded) - bit_cast<unsigned>(ROUNDER)), half = n >> 1;
  sum = sum * bit_cast<float>((unsigned)(half + 127) << 23) * bit_cast<float>((unsigned)(n - half + 127) << 23);
  return vanishes ? 0.f : sum;
}

// Taylor's series near zero, where the formula in exp would cancel.
INLINE float tanh(float x) {
  float size = fabs(x), square = x * x;
  float sum = multiply_add(square, -1382.f / 155925, 62.f / 2835);
  sum = multiply_add(multiply_add(sum, square, -17.f / 315), square, 2.f / 15);
  sum = multiply_add(multiply_add(sum, square, -1.f / 3), square, 1.f);
  float far = 1 - 2 / (exp(size > 10.f ? 20.f : 2 * size) + 1);
  return size < 0.3f ? x * sum : __builtin_copysignf(far, x);
}

#endif

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

template <class T> INLINE T silu_slope(T x) {
  T gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

// GELU is x times a gate: the normal distribution's function, or its approximation by tanh.

template <class T> INLINE T gelu_tanh_of(T x) { return tanh((T)0.7978845608028654 * (x + (T)0.044715 * x * x * x)); }

template <class T> INLINE T gelu_tanh_slope(T x) {
  T t = gelu_tanh_of(x), inner = (T)0.7978845608028654 * (1 + (T)(3 * 0.044715) * x * x);
  return (T)0.5 * (1 + t) + (T)0.5 * x * (1 - t * t) * inner;
}

#if ON_CUDA
template <class T> INLINE T normal_cdf(T x) { return (T)0.5 * (1 + erf(x * (T)0.7071067811865476)); }

template <class T> INLINE T gelu_slope(T x) {
  return normal_cdf(x) + x * (T)0.3989422804014327 * exp((T)-0.5 * x * x);
}
#endif
