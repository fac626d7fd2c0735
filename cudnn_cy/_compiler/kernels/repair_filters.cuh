// A block probes p.share elements of a filter's gradient, and all its threads work on the sum for each that is NaN.
const Count taps = p.kernel[0] * p.kernel[1] * p.kernel[2], pixels = p.size[0] * p.size[1] * p.size[2];
const auto element = [&](Count index, Count (&tap)[3]) {
    const Count filter = index / p.wide_sources / taps, rest = index / p.wide_sources % taps;
    tap[0] = rest / p.kernel[2] / p.kernel[1], tap[1] = rest / p.kernel[2] % p.kernel[1], tap[2] = rest % p.kernel[2];
    Offset offset = filter * p.filters[0] + index % p.wide_sources * p.filters[1];
    UNROLLED for (int axis = 0; axis < 3; axis++) offset += tap[axis] * p.filters[2 + axis];
    return at<Result>(data[1], offset);
};

const Count first = Count(block) * p.share, count = p.groups * p.wide_results * p.wide_sources * taps;
Count tap[3];
__shared__ bool is_clean[THREADS];
const float own = threadIdx.x < p.share && first + threadIdx.x < count ? widen(*element(first + threadIdx.x, tap)) : 0;
is_clean[threadIdx.x] = own == own;
if (__syncthreads_and(is_clean[threadIdx.x])) return;

ROLLED for (Count index = first; index < first + p.share; index++) {
    if (is_clean[index - first]) continue;
    Result* const result = element(index, tap);
    const Count filter = index / p.wide_sources / taps;
    const Count channel = filter / p.wide_results * p.wide_sources + index % p.wide_sources;
    Sum<float> sums[1];
    ROLLED for (Count term = threadIdx.x; term < p.batch * pixels && sums[0].value == sums[0].value; term += THREADS) {
        const Count sample = term / pixels, pixel = term % pixels;
        const Count position[3] = {pixel / p.size[2] / p.size[1], pixel / p.size[2] % p.size[1], pixel % p.size[2]};
        Offset source = sample * p.source[0] + channel * p.source[1];
        Offset other = sample * p.result[0] + filter * p.result[1];
        bool is_inside = true;
        UNROLLED for (int axis = 0; axis < 3; axis++) {
            const Offset there = position[axis] * p.stride[axis] + tap[axis] * p.dilation[axis] - p.before[axis];
            is_inside &= there >= 0 && there < p.extent[axis];
            source += there * p.source[2 + axis];
            other += position[axis] * p.result[2 + axis];
        }
        sums[0].add((is_inside ? widen(*at<Operand>(data[0], source)) : 0.0f) * widen(*at<Operand>(data[2], other)));
    }
    __shared__ Exchange<sizeof(sums) * THREADS / 32> exchange;
    combine_rows(sums, exchange.bytes);
    if (threadIdx.x == 0) *result = narrow<Result>(sums[0].value);
}
