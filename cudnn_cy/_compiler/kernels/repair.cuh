// A block owns a band of one sample along the first of three spatial axes. A NaN or an infinity in the source spoils
// every channel of its own group, at p.step or more positions in a row. So one channel of each group is probed at that
// distance, up to the first position of the next band. What another block repairs there stays spoiled in that group.
const Count sample = block / p.bands, first = block % p.bands * p.band, end = op::minimum(first + p.band, p.size[0]);
Result* const results = at<Result>(data[2], sample * p.result[0]);
const auto result_at = [&](Count channel, const Count (&position)[3]) {
    Offset offset = channel * p.result[1];
    UNROLLED for (int axis = 0; axis < 3; axis++) offset += position[axis] * p.result[2 + axis];
    return results + offset;
};
const auto channel_of = [&](Count group) { return group / p.each * p.wide_results + group % p.each * p.own_results; };
const auto is_finite = [](Result x) { return widen(x) - widen(x) == 0; };
const Count channels = p.groups * p.own_results;

bool is_clean = true;
const Count rows = (end - first + p.step[0] - 1) / p.step[0] + 1;
ROLLED for (Count probe = threadIdx.x % p.lanes; probe < p.groups * p.probes[0] * p.probes[1]; probe += p.lanes) {
    const Count channel = channel_of(probe % p.groups), pixel = probe / p.groups;
    const Count middle = op::minimum(pixel / p.probes[1] * p.step[1], p.size[1] - 1);
    const Count last = op::minimum(pixel % p.probes[1] * p.step[2], p.size[2] - 1);
    const Count own = threadIdx.x / p.lanes, apart = THREADS / p.lanes;
    ROLLED for (Count row = own; row < rows; row += 8 * apart) {
        Result found[8] = {};
        UNROLLED for (int i = 0; i < 8; i++)
            if (const Count next = row + i * apart; next < rows)
                found[i] = *result_at(channel, {op::minimum(first + next * p.step[0], p.size[0] - 1), middle, last});
        UNROLLED for (int i = 0; i < 8; i++) is_clean &= is_finite(found[i]);
    }
}
// A weight spoils one channel, at every pixel that its tap reaches. So every channel is probed on a grid of pixels.
ROLLED for (Count probe = threadIdx.x; probe < channels * p.spots[0] * p.spots[1] * p.spots[2]; probe += THREADS) {
    const Count channel = probe % channels, pixel = probe / channels;
    Count spot[3] = {pixel / p.spots[2] / p.spots[1], pixel / p.spots[2] % p.spots[1], pixel % p.spots[2]};
    UNROLLED for (int axis = 0; axis < 3; axis++)
        spot[axis] = op::minimum(p.first_spot[axis] + spot[axis] * p.gap[axis], p.last_spot[axis]);
    is_clean &= is_finite(*result_at(channel_of(channel / p.own_results) + channel % p.own_results, spot));
}
if (__syncthreads_and(is_clean)) return;

ROLLED for (Count index = threadIdx.x; index < (end - first) * p.size[1] * p.size[2] * channels; index += THREADS) {
    const Count pixel = index / channels, group = index % channels / p.own_results;
    const Count pack = group / p.each, slot = group % p.each, own = slot * p.own_results + index % p.own_results;
    const Count position[3] = {first + pixel / p.size[2] / p.size[1], pixel / p.size[2] % p.size[1], pixel % p.size[2]};
    Result* const result = result_at(pack * p.wide_results + own, position);
    if (widen(*result) == widen(*result)) continue;
    Real sum = 0;
    ROLLED for (Count tap = 0; tap < p.kernel[0] * p.kernel[1] * p.kernel[2] && sum == sum; tap++) {
        const Count taps[3] = {tap / p.kernel[2] / p.kernel[1], tap / p.kernel[2] % p.kernel[1], tap % p.kernel[2]};
        Offset source = sample * p.source[0] + (pack * p.wide_sources + slot * p.own_sources) * p.source[1];
        Offset weight = pack * p.pack + own * p.filters[0] + slot * p.own_sources * p.filters[1];
        bool is_inside = true;
        UNROLLED for (int axis = 0; axis < 3; axis++) {
            const Offset reach = Offset(taps[axis]) * p.dilation[axis] - p.before[axis], here = position[axis];
            const Offset there = IS_FORWARD ? here * p.stride[axis] + reach : (here - reach) / p.stride[axis];
            is_inside &= there >= 0 && there < p.extent[axis] && (IS_FORWARD || there * p.stride[axis] + reach == here);
            source += there * p.source[2 + axis];
            weight += taps[axis] * p.filters[2 + axis];
        }
        ROLLED for (Count c = 0; c < p.own_sources && sum == sum && (is_inside || IS_FORWARD); c++) {
            const Real x = is_inside ? widen(*at<Operand>(data[0], source + c * p.source[1])) : 0;
            sum = op::fma<Real>(x, widen(*at<Operand>(data[1], weight + c * p.filters[1])), sum);
        }
    }
    *result = narrow<Result>(sum);
}
