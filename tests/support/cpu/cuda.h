// What generated kernels use of CUDA, for the CPU. threads.c runs a block's threads as coroutines.

#define __device__ inline
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct Dimensions { unsigned x, y; };
extern "C" {
extern Dimensions threadIdx, blockIdx, blockDim;
extern unsigned shuffled[1024];
void __syncthreads();
void* memcpy(void*, const void*, unsigned long);
float fminf(float, float), fabsf(float), rintf(float), ldexpf(float, int);
int ilogbf(float);
}

#define UNARY(f) template <class T> T f(T x) { return __builtin_##f(x); }
#define BINARY(f) template <class T> T f(T x, T y) { return __builtin_##f(x, y); }
UNARY(sqrt) UNARY(exp) UNARY(log) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(erf) UNARY(erfc) UNARY(tanh) UNARY(expm1)
UNARY(log1p) UNARY(fabs) UNARY(ceil) UNARY(floor) BINARY(atan2) BINARY(fmod) BINARY(pow)
#undef UNARY
#undef BINARY
template <class T> T rsqrt(T x) { return 1 / __builtin_sqrt(x); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

#define max(x, y) ((x) > (y) ? (x) : (y))
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __double2ll_rn(x) (x >= 0x1p63 ? ~0ULL >> 1 : x < -0x1p63 ? 1ULL << 63 : __builtin_llrint(x))
#define __umulhi(x, y) (unsigned)((unsigned long long)(x) * (y) >> 32)

// One thread runs at a time.
template <class T> T atomicAdd(T* total, T more) {
    const T old = *total;
    *total = old + more;
    return old;
}

inline bool __syncthreads_and(bool holds) {
    static bool all;
    all = true;
    __syncthreads();
    all &= holds;
    __syncthreads();
    return all;
}

inline unsigned __shfl_xor_sync(unsigned, unsigned word, int distance) {
    const unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
    shuffled[own] = word;
    __syncthreads();
    word = shuffled[own ^ distance];
    __syncthreads();
    return word;
}
