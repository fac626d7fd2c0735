// Sorts entries of a key and a position. No two are equal, so any network gives the stable order.
// The first pass reads numbers of the type STORED, and the last writes the positions alone.
struct Entry {
    unsigned long long words[WORDS];  // the key above the position, in one word or in two
    __device__ bool operator<(const Entry& other) const {
        return words[0] != other.words[0] ? words[0] < other.words[0] : words[WORDS - 1] < other.words[WORDS - 1];
    }
};
Entry padding;  // it follows every real entry
padding.words[0] = padding.words[WORDS - 1] = ~0ULL;

const auto emit = [&](long long at, const Entry& entry) {
#if IS_LAST
    ((long long*)data[1])[at] = WORDS == 1 ? entry.words[0] & 0xffffffffULL : entry.words[WORDS - 1];
#else
    ((Entry*)data[1])[at] = entry;
#endif
};

#if IS_MERGE
// Each row has `runs` sorted runs of `length`. Each pair of them becomes one, cut off or padded to `kept`.
// A thread finds by bisection how many entries before its first come from either run, and merges ITEMS from there.
const long long pieces = (p.kept + ITEMS - 1) / ITEMS, pairs = (p.runs + 1) / 2;
const long long thread = (long long)block * THREADS + threadIdx.x, merged = thread / pieces;
if (merged >= p.rows * pairs) return;
const long long start = thread % pieces * ITEMS, run = merged % pairs * 2;
const Entry* const a = (const Entry*)data[0] + (merged / pairs * p.runs + run) * p.length;
const Entry* const b = a + p.length;
const long long a_length = p.length, b_length = run + 1 < p.runs ? p.length : 0;
long long i = start > b_length ? start - b_length : 0, high = start < a_length ? start : a_length;
while (i < high) {
    const long long middle = (i + high) / 2;
    if (a[middle] < b[start - 1 - middle]) i = middle + 1;
    else high = middle;
}
long long j = start - i;
for (long long k = start; k < start + ITEMS && k < p.kept; k++) {
    const Entry left = i < a_length ? a[i] : padding, right = j < b_length ? b[j] : padding;
    const bool is_right = right < left;
    emit(merged * p.kept + k, is_right ? right : left);
    j += is_right, i += !is_right;
}

#else
// Each row of `length` is cut into `runs` runs of 2**shift, a block sorts 2 * THREADS entries of them by a bitonic
// network, and each run keeps its first `kept`. The network leaves out what cannot reach the first `reach` of a run.
__shared__ Entry tile[2 * THREADS];
const int width = 1 << p.shift, reach = p.reach;
const long long first_run = (long long)block * (2 * THREADS >> p.shift);

for (int slot = threadIdx.x; slot < 2 * THREADS; slot += THREADS) {
    const long long run = first_run + (slot >> p.shift), row = run / p.runs;
    const long long position = run % p.runs * width + (slot & (width - 1));
    Entry entry = padding;
    if (row < p.rows && position < p.length) {
#if IS_FIRST
        const auto x = widen(((const STORED*)data[0])[row * p.length + position]);
        const KEY top = (KEY)1 << (8 * sizeof(KEY) - 1);
#if IS_REAL
        const KEY own = x == 0 ? 0 : bits<KEY>(x);
        KEY key = x != x ? ~(KEY)0 : own & top ? ~own : own | top;
#else
        KEY key = (KEY)(long long)x ^ top;
#endif
        if (p.descending) key = ~key;
        entry.words[WORDS - 1] = position;
        entry.words[0] = WORDS == 1 ? (unsigned long long)key << 32 | position : key;
#else
        entry = ((const Entry*)data[0])[row * p.length + position];
#endif
    }
    tile[slot] = entry;
}
__syncthreads();

const auto put_in_order = [&](int low, int high) {
    const Entry a = tile[low], b = tile[high];
    if (b < a) tile[low] = b, tile[high] = a;
};
const int own = threadIdx.x;
for (int sorted = 1; sorted < width; sorted *= 2) {
    const int span = sorted < reach ? sorted : reach, offset = own & (sorted - 1), base = 2 * (own - offset);
    if (offset < span) put_in_order(base + offset, base + sorted + span - 1 - offset);
    __syncthreads();
    for (int distance = span / 2; distance; distance /= 2) {
        const int low = 2 * own - (own & (distance - 1));
        if ((low & (2 * sorted - 1)) < reach) put_in_order(low, low + distance);
        __syncthreads();
    }
}

for (int slot = threadIdx.x; slot < 2 * THREADS; slot += THREADS) {
    const long long run = first_run + (slot >> p.shift), rank = slot & (width - 1);
    if (run < p.rows * p.runs && rank < p.kept) emit(run * p.kept + rank, tile[slot]);
}
#endif
