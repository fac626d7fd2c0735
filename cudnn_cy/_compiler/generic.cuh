// The frame of the generic elementwise kernel. generic.py defines the names in capitals.

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
template <int M> struct Float8 { unsigned char bits; };  // with M bits of mantissa
using E4M3 = Float8<3>;
using E5M2 = Float8<2>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool real = same<T, float> || same<T, double>;

template <class T> __device__ T widen(T x) { return x; }
__device__ float widen(BFloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
__device__ float widen(Half x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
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
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"((float)x));
        return y;
    } else if constexpr (same<T, BFloat16>) {
        const unsigned bits = __float_as_uint((float)x);
        return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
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
UNARY(rsqrt, 1 / ::sqrt(x))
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

template <class T> __device__ T ceil(T x) { if constexpr (real<T>) return ::ceil(x); else return x; }
template <class T> __device__ T floor(T x) { if constexpr (real<T>) return ::floor(x); else return x; }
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

struct Arguments {
    char* data[OPERANDS];
    long long count, is_packed, sizes[RANK], strides[OPERANDS][RANK];
    unsigned long long numbers[NUMBERS];
};

__device__ INDEX offset(const INDEX (&at)[RANK], const long long (&strides)[RANK]) {
    INDEX total = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; axis++) total += at[axis] * (INDEX)strides[axis];
    return total;
}

// Neighbours in memory, which one instruction moves. Unless the arrays are packed, only the first is in use.
template <class T> struct alignas(LANES * sizeof(T)) Lanes { T of[LANES]; };

template <class T> __device__ Lanes<T> load(const T* first, bool is_packed) {
    if (is_packed) return *(const Lanes<T>*)first;
    return {{*first}};
}

template <class T> __device__ void store(T* first, const Lanes<T>& lanes, bool is_packed) {
    if (is_packed) *(Lanes<T>*)first = lanes;
    else *first = lanes.of[0];
}

extern "C" __global__ void main_(const Arguments p) {
    for (INDEX i = (INDEX)blockIdx.x * blockDim.x + threadIdx.x; i < (INDEX)p.count; i += gridDim.x * blockDim.x) {
        INDEX at[RANK], left = i;
#pragma unroll
        for (int axis = RANK - 1; axis > 0; axis--) {
            at[axis] = left % (INDEX)p.sizes[axis];
            left /= (INDEX)p.sizes[axis];
        }
        at[0] = left;
        const bool is_packed = LANES > 1 && p.is_packed;
        LOADS
#pragma unroll
        for (int lane = 0; lane < LANES && (lane == 0 || is_packed); lane++) {
            BODY
        }
        STORES
    }
}
