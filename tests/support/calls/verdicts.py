"""How closely the results of an example must follow their float64 reference."""

import numpy as np
from support.calls.contents import all_contents
from support.calls.drawn_calls import CALLS
from support.calls.examples import ELEMENTWISE
from support.interpreter import FLOAT8
from support.running import array
from support.tolerance import TOLERANCES

# These only move or choose elements.
EXACT = {"broadcast_to", "cat", "chunk", "clone", "contiguous", "flatten", "flip", "narrow", "permute", "reshape"}
EXACT |= {"split", "squeeze", "stack", "transpose", "unsqueeze", "pad", "amax", "amin", "max_pool1d", "max_pool2d"}
EXACT |= {"max_pool3d", "abs", "ceil", "clamp", "clip", "floor", "hardtanh", "masked_fill", "maximum", "minimum"}
EXACT |= {"neg", "relu", "relu6", "relu_backward", "sign", "trunc", "where", "gen_index"}
_SLOPES = {name for name in ELEMENTWISE if name.endswith("_backward")}
_CONVOLUTIONS = {name for name in CALLS if name.startswith("conv")} - {"conv_backward_bias"}
_NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
_RESAMPLING = {"grid_sample", "interpolate"}
# Zero times an infinity or a NaN is NaN, and where these have a weight of zero it is open whether they multiply by it.
# So a result that is not finite in the reference may be finite, if those elements have no bearing on it.
SKIPPING = _CONVOLUTIONS | _RESAMPLING | {"ctc_loss"}
# A result may be not finite although the reference is.
SPREADING = SKIPPING | {"scaled_dot_product_attention"}
# Of results that are not finite, NaN and the infinities may stand for each other.
REORDERING = SPREADING | _NORMS | {"cross_entropy", "log_softmax"}
_TOLERANCES = TOLERANCES | {"float8_e4m3fn": 0.07, "float8_e5m2": 0.13}


def _limit(example, contents, expected):
    """An error counts against the element's own size, or the largest one's if many go into each; and against 1."""
    if expected.dtype not in _TOLERANCES or (example.name in EXACT and not example.cotangent):
        return 0
    sizes = np.where(np.isfinite(expected.values), np.abs(expected.values), 0)
    if example.cotangent:  # a composed gradient rounds after each of its steps, to the narrowest dtype among them
        return 4 * max(_TOLERANCES.get(x.dtype, 0) for x in example.arrays) * sizes.max(initial=1)
    if example.name in _CONVOLUTIONS and example.inputs[0].dtype in FLOAT8:  # tensor cores sum these roughly
        return max(_TOLERANCES[expected.dtype], _TOLERANCES["float16"]) * sizes.max(initial=1)
    if example.name in _SLOPES:  # the error of the slope is multiplied too
        sizes = sizes + np.nan_to_num(np.abs(contents[example.inputs[0]]), posinf=0)
    return _TOLERANCES[expected.dtype] * (sizes + 1 if example.name in ELEMENTWISE else sizes.max(initial=1))


def _agrees(example, contents, actual, expected):
    found, wanted = actual.values, expected.values
    if "float" not in expected.dtype:
        return found == wanted
    with np.errstate(all="ignore"):
        same = array(found, expected.dtype).values == array(wanted, expected.dtype).values
        return (
            same
            | (np.isnan(found) & np.isnan(wanted))
            | (np.abs(found - wanted) <= _limit(example, contents, expected))
        )


def _excused(example, contents, actual, expected, reference):
    """Where an operand that is not finite may make the two differ."""
    name, is_finite, should_be = example.name, np.isfinite(actual.values), np.isfinite(expected.values)
    is_gradient = example.cotangent is not None
    may_spread = is_gradient or (name in SPREADING and _spoiled_samples(example, contents))
    excused = ~is_finite & np.where(should_be, may_spread, is_gradient or name in REORDERING)
    if is_gradient or name in SKIPPING:
        a, b = (reference(_replaced(contents, seed)) for seed in range(2))
        excused |= (
            ~should_be & np.isclose(a.values, b.values, rtol=0, atol=1e-13) & _agrees(example, contents, actual, a)
        )
    if is_gradient:
        return excused
    if name in _SLOPES:  # an infinity times a slope that underflows
        excused |= ~is_finite & ~should_be & np.isinf(contents[example.inputs[0]])
    if name in _CONVOLUTIONS and actual.dtype in FLOAT8:  # an infinity that stands for NaN, saturated
        excused |= np.isnan(expected.values) & (np.abs(actual.values) == FLOAT8[actual.dtype][-1])
    if name == "grid_sample":  # PyTorch's own kernels differ on such a point
        excused |= ~np.isfinite(contents[example.inputs[1]]).all(-1)[:, None]
    if name == "ctc_loss":  # below float64, -inf counts as -80; and log softmax may leave a frame of -inf as it is
        is_impossible = contents[example.inputs[0]] == -np.inf
        excused |= is_impossible.any() & (actual.dtype != "float64") & (actual.values > 0)
        excused |= is_impossible.all(-1).any() & ~should_be
    return excused


def _spoiled_samples(example, contents):
    """What is not finite in one sample of a batch must stay there. True if there is no such bound."""
    x = example.inputs[example.name == "conv_backward_data"]
    has_batch = len(x.shape) >= max(len(other.shape) for other in example.inputs)
    others = [values for other, values in contents.items() if other is not x and other in example.inputs]
    are_others_finite = all(np.isfinite(values).all() for values in others)
    if example.name in _CONVOLUTIONS:  # only what meets the padding, and a transposed one has none
        return not are_others_finite and not example.name.startswith(("conv_transpose", "conv_backward_data"))
    if example.name == "ctc_loss" or not has_batch or not are_others_finite:
        return True
    return ~np.isfinite(contents[x]).all(tuple(range(1, len(x.shape))), keepdims=True)


def _replaced(contents, seed):
    """With random numbers for what is not finite."""
    rng = np.random.default_rng(seed)
    return {x: np.where(np.isfinite(v), v, rng.standard_normal(v.shape).astype(v.dtype)) for x, v in contents.items()}


def faults(example, run, reference, integers=True):
    """Yields a description of each result that is wrong, for each of the example's contents."""
    for title, contents in all_contents(example, integers):
        for index, (actual, expected) in enumerate(zip(run(contents), reference(contents), strict=True)):
            where = f"{title}, result {index}"
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                yield f"{where}: {actual.dtype} {actual.shape} instead of {expected.dtype} {expected.shape}"
                continue
            wrong = ~_agrees(example, contents, actual, expected)
            if wrong.any() and title != "as drawn":
                wrong &= ~_excused(example, contents, actual, expected, lambda c, i=index: reference(c)[i])
            if wrong.any():
                yield f"{where}: {_described(example, contents, wrong, actual.values, expected.values)}"


def _described(example, contents, wrong, found, wanted):
    lines = [f"{wrong.sum()} of {wrong.size} are wrong"]
    kinds = {}
    for at in map(tuple, np.argwhere(wrong)[:2000].tolist()):
        kinds.setdefault(tuple("finite" if np.isfinite(x[at]) else str(x[at]) for x in (found, wanted)), []).append(at)
    for at in [at for places in kinds.values() for at in places[:2]]:
        lines.append(f"{found[at]} for {wanted[at]} at {at}")
        if example.name in ELEMENTWISE and not example.cotangent:
            lines[-1] += f" of {[np.broadcast_to(contents[x], wrong.shape)[at].item() for x in example.inputs]}"
    return "; ".join(lines)
