// What every generated kernel starts with. It includes no header, and the tests also compile it for the CPU.

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
template <int M> struct Float8 { unsigned char bits; };  // with M bits of mantissa
using E4M3 = Float8<3>;
using E5M2 = Float8<2>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool real = same<T, float> || same<T, double>;

// The first bytes of x as a T.
template <class T, class U> __device__ T bits(const U& x) {
    T y;
    memcpy(&y, &x, sizeof(T));
    return y;
}

template <class T> __device__ T zero() { return {}; }

template <class T> __device__ T widen(T x) { return x; }
__device__ float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ float widen(Half x) {
    float y;
#ifdef __CUDA_ARCH__
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
#else
    y = bits<_Float16>(x);
#endif
    return y;
}
__device__ float widen(E5M2 x) { return widen(Half{(unsigned short)(x.bits << 8)}); }
__device__ float widen(E4M3 x) {
    if ((x.bits & 0x7f) == 0x7f) return __int_as_float(0x7fc00000);
    return widen(Half{(unsigned short)((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256;
}

template <int M> __device__ Float8<M> to_float8(float x) {
    if (x != x) return {0x7f};
    const int bias = (1 << (6 - M)) - 1;
    const float size = fminf(fabsf(x), M == 3 ? 448.0f : 57344.0f);
    const int exponent = size == 0 ? 1 - bias : max(ilogbf(size), 1 - bias);
    const int bits = ((exponent + bias - 1) << M) + (int)rintf(ldexpf(size, M - exponent));
    return {(unsigned char)(bits | (__float_as_uint(x) >> 31) << 7)};
}

// To the nearest value of T. Integers and fp8 saturate.
template <class T, class U> __device__ T narrow(U x) {
    if constexpr (same<T, U> || real<T> || same<T, bool>) {
        return (T)x;
    } else if constexpr (same<T, Half>) {
        Half y;
#ifdef __CUDA_ARCH__
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"((float)x));
#else
        y = bits<Half>((_Float16)(float)x);
#endif
        return y;
    } else if constexpr (same<T, BFloat16>) {
#if __CUDA_ARCH__ >= 800
        unsigned pair;  // the instruction for one number is slower
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.0f), "f"((float)x));
        return {(unsigned short)pair};
#else
        const unsigned bits = __float_as_uint((float)x);
        return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
    } else if constexpr (same<T, E4M3> || same<T, E5M2>) {
        return to_float8<same<T, E4M3> ? 3 : 2>((float)x);
    } else {
        constexpr bool is_signed = T(-1) < 0;
        constexpr long long high = (long long)(~0ULL >> (64 - 8 * sizeof(T) + is_signed));
        constexpr long long low = is_signed ? -high - 1 : 0;
        long long whole;
        if constexpr (real<U>) whole = x != x ? 0 : __double2ll_rn((double)x);
        else whole = x;
        return (T)(whole < low ? low : whole > high ? high : whole);
    }
}

namespace op {
#define UNARY(name, value) template <class T> __device__ T name(T x) { return value; }
#define BINARY(name, value) template <class T> __device__ T name(T x, T y) { return value; }
UNARY(sqrt, ::sqrt(x))
UNARY(rsqrt, ::rsqrt(x))
UNARY(reciprocal, 1 / x)
UNARY(exp, ::exp(x))
UNARY(log, ::log(x))
UNARY(sin, ::sin(x))
UNARY(cos, ::cos(x))
UNARY(tan, ::tan(x))
UNARY(erf, ::erf(x))
UNARY(tanh, ::tanh(x))
UNARY(abs, x <= 0 ? T(0) - x : x)
UNARY(relu, x < 0 ? T(0) : x)
UNARY(sigmoid, 1 / (1 + ::exp(-x)))
UNARY(silu, x / (1 + ::exp(-x)))
UNARY(gelu, x * T(0.5) * ::erfc(x * T(-0.70710678118654752)))
UNARY(gelu_tanh, x * T(0.5) * (1 + ::tanh(T(0.79788456080286536) * (x + T(0.044715) * x * x * x))))
BINARY(atan2, ::atan2(x, y))
BINARY(maximum, x != x || x > y ? x : y)
BINARY(minimum, x != x || x < y ? x : y)
BINARY(relu_backward, x <= 0 ? T(0) : y)
BINARY(leaky_relu, x > 0 ? x : x * y)
BINARY(elu, x > 0 ? x : ::expm1(x) * y)
BINARY(softplus, (x * y > 0 ? x : T(0)) + ::log1p(::exp(-::fabs(x * y))) / y)
#if __CUDA_ARCH__ >= 800
__device__ float maximum(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}
__device__ float minimum(float x, float y) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}
#endif

// Kernels are compiled with no contraction but this one, so a value has the same bits in every kernel that computes it.
template <class T> __device__ T fma(T x, T y, T z) { return ::fma(x, y, z); }

// The upper half of SplitMix64's output at a position of the sequence that starts at `key`.
__device__ long long random_bits(long long key, long long position) {
    unsigned long long x = key + position * 0x9e3779b97f4a7c15ULL;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    return (x ^ x >> 27) * 0x94d049bb133111ebULL >> 32;
}

template <class T> __device__ T report(T x, bool is_wrong, long long code, char* mailbox) {
    if (is_wrong) *(volatile long long*)mailbox = code;
    return x;
}

template <class T> __device__ T ceil(T x) { if constexpr (real<T>) return ::ceil(x); else return x; }
template <class T> __device__ T floor(T x) { if constexpr (real<T>) return ::floor(x); else return x; }
template <class T> __device__ T div(T x, T y) { if constexpr (real<T>) return x / y; else return y ? x / y : 0; }
template <class T> __device__ T fmod(T x, T y) { if constexpr (real<T>) return ::fmod(x, y); else return y ? x % y : 0; }
template <class T> __device__ T pow(T x, T y) {
    if constexpr (real<T>) {
        return ::pow(x, y);
    } else {
        if (y < 0) return x == 1 || x == -1 ? (y % 2 ? x : T(1)) : T(0);
        unsigned long long result = 1, factor = x;
        for (unsigned long long left = y; left; left >>= 1, factor *= factor)
            if (left & 1) result *= factor;
        return (T)result;
    }
}
}

// With about six digits, for results that are rounded to a half type.
namespace rough {
__device__ float exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return ::pow(2.0f, x);
#endif
}
__device__ double reciprocal(double x) { return 1 / x; }
__device__ float reciprocal(float x) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return 1 / x;
#endif
}
__device__ float exp(float x) { return exp2(x * 1.442695041f); }
__device__ float sigmoid(float x) { return reciprocal(1 + exp2(x * -1.442695041f)); }
__device__ float silu(float x) { return x * sigmoid(x); }
__device__ float gelu_tanh(float x) { return x * sigmoid(x * op::fma(x * x, 0.0713548163f, 1.595769122f)); }

// The normal distribution's tail by formula 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
__device__ float gelu(float x) {
    const float t = reciprocal(op::fma(fabsf(x), 0.2316419f, 1.0f));
    float tail = op::fma(t, 0.530702714f, -0.726576013f);
    tail = op::fma(op::fma(op::fma(tail, t, 0.710706871f), t, -0.142248368f), t, 0.127414796f);
    tail *= t * exp2(x * x * -0.721347520f);
    return x * (x < 0 ? tail : 1 - tail);
}
}

#if WIDE
using Index = unsigned long long;
using Offset = long long;
#else
using Index = unsigned;
using Offset = int;
struct Divisor { unsigned multiplier, shift; };
__device__ Index operator/(Index x, Divisor by) { return (__umulhi(x, by.multiplier) + x) >> by.shift; }
#endif

template <class T> __device__ T* at(char* array, Index offset) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(array));
#endif
    return (T*)array + (Offset)offset;
}

// Neighbours in memory, which move in words of up to 16 bytes.
template <class T, int N> struct Vector { T of[N]; };
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words { unsigned of[BYTES / 4]; };
template <> struct Words<2> { unsigned short of; };

template <int N, class T> __device__ Vector<T, N> load(const T* first, bool is_read) {
    Words<N * sizeof(T)> words = {};
    if (is_read) words = *(const Words<N * sizeof(T)>*)first;
    return bits<Vector<T, N>>(words);
}

template <int N, class T> __device__ void store(T* first, const Vector<T, N>& lanes) {
    *(Words<N * sizeof(T)>*)first = bits<Words<N * sizeof(T)>>(lanes);
}

// Its rows are a word longer than its side, so that a column lies in different banks of shared memory.
template <class T, int SIDE> using Tile = T[SIDE][SIDE + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
