// Running sums along the middle axis of (outer, length, inner), in a fixed order. A line is one (outer, inner) pair.
// `along` threads, which lie `step` apart in the block, share a line, and each takes ITEMS neighbours in each round.
// A line may be cut into parts, each with its own block. One pass then stores the parts' totals, those are scanned, and
// another pass starts each part from the total of the parts before it.
const STORED* const x = (const STORED*)data[0];
const bool* const heads = (const bool*)data[1];  // where a sum starts anew; may be null
const SUM* const before = (const SUM*)data[2];  // (outer, parts, inner); may be null
RESULT* const y = (RESULT*)data[3];  // with IS_TOTAL, (outer, parts, inner)
bool* const has_heads = (bool*)data[4];  // likewise; may be null

struct Partial { SUM sum; bool has_head; };
const auto joined = [](Partial a, Partial b) { return b.has_head ? b : Partial{a.sum + b.sum, a.has_head}; };
__shared__ Partial partials[THREADS];

const int own = threadIdx.x, step = p.step, along = p.along, slot = own / step % along;
const long long part = block % p.parts;
const long long line = block / p.parts * (THREADS / along) + own / (step * along) * step + own % step;
const long long length = line < p.lines ? p.length : 0, outer = line / p.inner, inner = line % p.inner;
const long long origin = outer * p.length * p.inner + inner, total_at = (outer * p.parts + part) * p.inner + inner;

Partial carry = {before && part && length ? before[total_at - p.inner] : (SUM)0, false};
for (long long round = 0; round < p.rounds; round++) {
    const long long first = ((part * p.rounds + round) * along + slot) * ITEMS;
    Partial items[ITEMS];
    UNROLLED for (int k = 0; k < ITEMS; k++) {
        const long long at = origin + (first + k) * p.inner;
        items[k] = {(SUM)0, false};
        if (first + k < length) items[k] = {(SUM)widen(x[at]), heads && heads[at]};
    }
    UNROLLED for (int k = 1; k < ITEMS; k++) items[k] = joined(items[k - 1], items[k]);

    Partial mine = partials[own] = items[ITEMS - 1];
    __syncthreads();
    for (int distance = 1; distance < along; distance *= 2) {
        if (slot >= distance) mine = joined(partials[own - distance * step], mine);
        __syncthreads();
        partials[own] = mine;
        __syncthreads();
    }
    const Partial start = slot ? joined(carry, partials[own - step]) : carry;
    carry = joined(carry, partials[own + (along - 1 - slot) * step]);
    __syncthreads();

    UNROLLED for (int k = 0; k < ITEMS; k++)
        if (!IS_TOTAL && first + k < length) y[origin + (first + k) * p.inner] = narrow<RESULT>(joined(start, items[k]).sum);
}
if (IS_TOTAL && length && slot == 0) {
    y[total_at] = narrow<RESULT>(carry.sum);
    if (has_heads) has_heads[total_at] = carry.has_head;
}
