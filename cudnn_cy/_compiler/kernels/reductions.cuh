// Accumulators, and how the threads of a block combine theirs. The order is fixed, so each run gives the same bits.

template <class T> __device__ T highest() {
    if constexpr (real<T>) return __int_as_float(0x7f800000);
    else if constexpr (same<T, bool>) return true;
    else return (T)(~0ULL >> (64 - 8 * sizeof(T) + (T(-1) < 0)));
}
template <class T> __device__ T lowest() {
    if constexpr (real<T>) return -highest<T>();
    else return T(-1) < 0 ? -highest<T>() - 1 : 0;
}

#define ACCUMULATOR(Name, start, next)                          \
    template <class T> struct Name {                            \
        T value = start;                                        \
        __device__ void add(T x) { value = next; }              \
        __device__ void merge(Name other) { add(other.value); } \
    };
ACCUMULATOR(Sum, 0, value + x)
ACCUMULATOR(Product, 1, value * x)
ACCUMULATOR(Maximum, lowest<T>(), op::maximum(value, x))
ACCUMULATOR(Minimum, highest<T>(), op::minimum(value, x))

// The mean and the sum of squared deviations from it, in one pass and with no cancellation: Welford's and Chan's rules.
template <class T> struct Moments {
    T count = 0, value = 0, squares = 0;
    __device__ void add(T x) {
        const T deviation = x - value;
        value = op::fma(deviation, rough::reciprocal(count += 1), value);
        squares = op::fma(deviation, x - value, squares);
    }
    __device__ void add(T more, T mean, T more_squares) {
        const T deviation = mean - value, share = count == 0 ? 1 : more * rough::reciprocal(count + more);
        value = op::fma(deviation, share, value);
        squares += op::fma(deviation * share, deviation * count, more_squares);
        count += more;
    }
    __device__ void merge(Moments other) { add(other.count, other.value, other.squares); }
};

// The maximum and the sum of exp(x - maximum), in one pass. It starts at a finite number, so that -inf adds nothing.
template <class T, bool IS_ROUGH> struct PowersOf {
    T value = same<T, float> ? -0x1.fffffep127 : -0x1.fffffffffffffp1023, total = 0;
    __device__ void add(T x, T count = 1) {
        const T distance = -op::abs(x - value), ratio = IS_ROUGH ? rough::exp(distance) : op::exp(distance);
        total = x > value ? op::fma(total, ratio, count) : op::fma(count, ratio, total);
        value = x > value ? x : value;
    }
    __device__ void merge(PowersOf other) { add(other.value, other.total); }
};
template <class T> using Powers = PowersOf<T, false>;
template <class T> using RoughPowers = PowersOf<T, true>;

// NaN wins, and of equals the first.
template <class T, class P, bool IS_MAXIMUM> struct Extreme {
    T value = IS_MAXIMUM ? lowest<T>() : highest<T>();
    P position = highest<P>();
    __device__ void add(T x, P where) {
        const bool is_better = (IS_MAXIMUM ? !(x <= value) : !(x >= value)) & (value == value);
        if (is_better | (((x == value) | (x != x)) & (where < position))) value = x, position = where;
    }
    __device__ void merge(Extreme other) { add(other.value, other.position); }
};
template <class T, class P> using Argmax = Extreme<T, P, true>;
template <class T, class P> using Argmin = Extreme<T, P, false>;

template <int BYTES> struct alignas(16) Exchange { char bytes[BYTES]; };

template <class A> __device__ A from_thread_beside(const A& own, int distance) {
    unsigned words[(sizeof(A) + 3) / 4] = {};
    memcpy(words, &own, sizeof(A));
    UNROLLED for (unsigned& word : words) word = __shfl_xor_sync(~0u, word, distance);
    return bits<A>(words);
}

// Over the lanes, and the threads along x, whose count is a power of two. Every thread gets the result in lane 0.
template <class A, int N> __device__ void combine_rows(A (&lanes)[N], char* exchange) {
    A& total = lanes[0];
    UNROLLED for (int l = 1; l < N; l++) total.merge(lanes[l]);
    UNROLLED for (int distance = 1; distance < 32; distance *= 2)
        if (distance < blockDim.x) total.merge(from_thread_beside(total, distance));
    if (blockDim.x <= 32) return;
    const int warps = blockDim.x / 32;
    A* const slots = (A*)exchange + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = total;
    __syncthreads();
    total = slots[0];
    ROLLED for (int warp = 1; warp < warps; warp++) total.merge(slots[warp]);
    __syncthreads();
}

// Over the threads along y, each lane apart. Every thread gets the results.
template <class A, int N> __device__ void combine_columns(A (&lanes)[N], char* exchange) {
    A* const slots = (A*)exchange + threadIdx.x;
    if (blockDim.y == 1) return;
    ROLLED for (int left = blockDim.y; left > 1;) {
        const int half = (left + 1) / 2;
        if (threadIdx.y >= half && threadIdx.y < left)
            UNROLLED for (int l = 0; l < N; l++) slots[l * THREADS + threadIdx.y * blockDim.x] = lanes[l];
        __syncthreads();
        if (threadIdx.y + half < left)
            UNROLLED for (int l = 0; l < N; l++) lanes[l].merge(slots[l * THREADS + (threadIdx.y + half) * blockDim.x]);
        left = half;
    }
    if (threadIdx.y == 0) UNROLLED for (int l = 0; l < N; l++) slots[l * THREADS] = lanes[l];
    __syncthreads();
    UNROLLED for (int l = 0; l < N; l++) lanes[l] = slots[l * THREADS];
    __syncthreads();
}
