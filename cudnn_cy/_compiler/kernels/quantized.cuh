// y = x @ dequantize(weight, scales).T. A block makes ROWS x COLUMNS results, and its threads share out the depth in
// runs of RUN weights. A tile that passes the edge repeats the last row or column, and does not store those.
const unsigned row_tiles = (p.rows + ROWS - 1) / ROWS;
const unsigned first_row = block % row_tiles * ROWS, first_column = block / row_tiles * COLUMNS;
constexpr int WORDS = RUN * BITS / 32;

const Factor* factors[ROWS];
const unsigned* weights[COLUMNS];
const Scale* scales[COLUMNS];
UNROLLED for (int r = 0; r < ROWS; r++)
    factors[r] = at<Factor>(data[0], Index(op::minimum(first_row + r, p.rows - 1)) * p.runs * RUN);
UNROLLED for (int c = 0; c < COLUMNS; c++) {
    const unsigned column = op::minimum(first_column + c, p.columns - 1);
    weights[c] = at<unsigned>(data[1], Index(column) * p.runs * WORDS);
    scales[c] = at<Scale>(data[2], Index(column / p.block_columns) * p.scales);
}

struct Totals {
    float of[ROWS][COLUMNS];
    __device__ void merge(const Totals& other) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int c = 0; c < COLUMNS; c++) of[r][c] += other.of[r][c];
    }
} totals[1] = {};

ROLLED for (unsigned first = threadIdx.x; first < p.runs; first += ITEMS * THREADS) {
    // All the weights are asked for before any is used. A run past the end is zeros.
    Vector<unsigned, WORDS> words[ITEMS][COLUMNS];
    Scale scale[ITEMS][COLUMNS];
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        const unsigned run = first + i * THREADS, own = run / p.block_runs;
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            words[i][c] = load<WORDS>(weights[c] + run * WORDS, run < p.runs);
            scale[i][c] = run < p.runs ? scales[c][own] : zero<Scale>();
        }
    }
    UNROLLED for (int i = 0; i < ITEMS; i++) {
        const unsigned run = first + i * THREADS;
        float numbers[COLUMNS][RUN];
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            UNROLLED for (int k = 0; k < RUN; k++) {
                const unsigned half = words[i][c].of[k * BITS / 32] >> (k * BITS & 16), shift = k * BITS & 15;
#if IS_FLOAT
                numbers[c][k] = widen(Weight{(unsigned char)(half >> shift)});
#else
                // Converting an integer is slow. So its bits, with the sign flipped, become the digits of a float in
                // which they count as units, and that float's value for the integer 0 is subtracted.
                const unsigned origin = (150 - shift) << 23 | 1 << (shift + BITS - 1);
                const unsigned mask = ((1 << BITS) - 1) << shift;
                unsigned moved = (half & mask) ^ origin;
#ifdef __CUDA_ARCH__
                asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(moved) : "r"(half), "r"(mask), "r"(origin));  // in one step
#endif
                numbers[c][k] = __uint_as_float(moved) - __uint_as_float(origin);
#endif
            }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Vector<Factor, RUN> x = load<RUN>(factors[r] + run * RUN, run < p.runs);
            UNROLLED for (int c = 0; c < COLUMNS; c++) {
                float sum = 0;
                UNROLLED for (int k = 0; k < RUN; k++) sum = op::fma(widen(x.of[k]), numbers[c][k], sum);
                totals[0].of[r][c] = op::fma(sum, (float)widen(scale[i][c]), totals[0].of[r][c]);
            }
        }
    }
}

__shared__ Exchange<sizeof(Totals) * THREADS / 32> exchange;
combine_rows(totals, exchange.bytes);
if (threadIdx.x == 0)
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int c = 0; c < COLUMNS; c++)
            if (first_row + r < p.rows && first_column + c < p.columns)
                *at<Result>(data[3], Index(first_row + r) * p.columns + first_column + c) =
                    narrow<Result>(totals[0].of[r][c]);
