// The CTC loss of one sequence for each block: the forward-backward algorithm on logarithms, in float64.
// Its states are the labels with a blank before and after each. The sums run in a fixed order.
const Real* const x = (const Real*)data[0] + block * p.classes;
const Real* const labels = (const Real*)data[1] + block * p.longest;
const long long frames = ((const Real*)data[2])[block], length = ((const Real*)data[3])[block];
Real* const gradient = data[5] ? (Real*)data[5] + block * p.classes : nullptr;
const long long states = 2 * length + 1, width = 2 * p.longest + 1, frame = p.batch * p.classes;
double* const table = (double*)data[6] + block * p.rows * width;
const double never = -(double)__int_as_float(0x7f800000);

const auto symbol = [&](long long s) { return s % 2 ? (long long)labels[s / 2] : p.blank; };
const auto may_skip_to = [&](long long s) { return s % 2 && s >= 3 && s < states && labels[s / 2] != labels[s / 2 - 1]; };
const auto log_add = [](double a, double b, double c) {
    const double top = op::maximum(op::maximum(a, b), op::maximum(c, -1e300));
    return top + ::log(::exp(a - top) + ::exp(b - top) + ::exp(c - top));
};
// Row t has the paths through the first t frames.
const auto alphas = [&](long long t) { return table + (gradient ? t : t % 2) * width; };

for (long long s = threadIdx.x; s < states; s += THREADS) table[s] = s ? never : 0;
__syncthreads();
for (long long t = 0; t < frames; t++) {
    const double* const old = alphas(t);
    for (long long s = threadIdx.x; s < states; s += THREADS)
        alphas(t + 1)[s] =
            log_add(old[s], s ? old[s - 1] : never, may_skip_to(s) ? old[s - 2] : never) + x[t * frame + symbol(s)];
    __syncthreads();
}
const double loss = -log_add(alphas(frames)[states - 1], length ? alphas(frames)[states - 2] : never, never);
if (threadIdx.x == 0) ((Real*)data[4])[block] = loss;
if (!gradient) return;
__syncthreads();

// The last two rows take turns to hold the paths from each state on. Each alpha becomes its state's share of a frame.
const auto betas = [&](long long t) { return table + (p.rows - 1 - t % 2) * width; };
for (long long t = frames - 1; t >= 0; t--) {
    const double* const old = betas(t + 1);
    for (long long s = threadIdx.x; s < states; s += THREADS) {
        const double ahead = t == frames - 1
            ? (s >= states - 2 ? 0 : never)
            : log_add(old[s], s + 1 < states ? old[s + 1] : never, may_skip_to(s + 2) ? old[s + 2] : never);
        alphas(t + 1)[s] = ::exp(alphas(t + 1)[s] + ahead + loss);
        betas(t)[s] = ahead + x[t * frame + symbol(s)];
    }
    __syncthreads();
}

// Two rows are free again. For each state they get the next one of its class, and whether it is the first.
long long* const next = (long long*)betas(0);
long long* const is_first = (long long*)betas(1);
for (long long s = threadIdx.x; s < states; s += THREADS) {
    long long later = s + 2, earlier = s - 2;
    while (later < states && symbol(later) != symbol(s)) later += 2;
    while (earlier >= 0 && symbol(earlier) != symbol(s)) earlier -= 2;
    next[s] = later, is_first[s] = earlier < 0;
}
for (long long i = threadIdx.x; i < frames * p.classes; i += THREADS) {
    const long long at = i / p.classes * frame + i % p.classes;
    gradient[at] = ::exp(x[at]);
}
__syncthreads();
for (long long i = threadIdx.x; i < frames * states; i += THREADS) {
    const long long t = i % frames, first = i / frames, at = t * frame + symbol(first);
    if (!is_first[first]) continue;
    double share = 0;
    for (long long s = first; s < states; s = next[s]) share += alphas(t + 1)[s];
    gradient[at] = ::exp((double)x[at]) - share;
}
