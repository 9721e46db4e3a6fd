"""The ways in which a random graph grows. Each takes a `Draft`, and returns the variables that it added."""

import numpy as np

from tests.ops.samples import SAMPLES
from tests.support.sample_graphs import map_arrays
from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.op import Primitive
from unfreeze.ops.indexing.indexing import check_indices, unslice
from unfreeze.ops.quantized.quantization import dequantize
from unfreeze.ops.shapes.creation import barrier

MOVES, WEIGHTED = {}, []
ANY, NUMBER, REAL = "biufcT", "iufc", "iuf"


class MisfitError(Exception):
    """The move does not suit the graph."""


def require(condition):
    if not condition:
        raise MisfitError


def move(weight, name=None):
    def register(function):
        MOVES[name or function.__name__] = function
        WEIGHTED.extend([function] * weight)
        return function

    return register


def _kinds(op):
    return op.schema.roles[0].kinds


def _axis(d, x):
    rank = len(d.shape(x))
    return d.below(rank) - rank * d.below(2)


def _axes(d, x):
    rank = len(d.shape(x))
    return d.pick([_axis(d, x), -1, None, d.shuffled(range(rank))[: d.between(1, rank)]])


def _indices(d, x, axis, shape):
    """In range, from either end, of any integer dtype, and sometimes computed."""
    extents, dtype = d.shape(x)[axis], d.dtype("iu")
    require(dtype.isbuiltin == 1)
    if d.one_in(4):
        return ops.mod(ops.cast(d.leaf(dtype, shape), "int64"), ops.size(x, axis))
    require(min(extents) > 0)
    low, high = dtypes.integer_limits(dtype)
    arrays = [
        d.data.integers(max(low, -n), min(high, n), [size[side] for size in shape]).astype(dtype)
        for side, n in enumerate(extents)
    ]
    return d.fed(*map(np.asarray, arrays))


DOMAINS = {
    **dict.fromkeys(["sqrt", "rsqrt", "log", "log1p", "acosh", "lgamma", "reciprocal"], lambda x: x * x + 1.25),
    **dict.fromkeys(["asin", "acos", "atanh"], lambda x: ops.tanh(x) * 0.75),
}
UNARY = """negative abs sign floor ceil round trunc square reciprocal sqrt rsqrt exp expm1 log log1p tanh erf erfc sin
cos tan asin acos atan sinh cosh asinh acosh atanh lgamma relu sigmoid gelu silu softplus elu leaky_relu hard_swish
isnan isinf isfinite logical_not bitwise_not bitwise_count identity zeros_like ones_like"""
BINARY = """add subtract multiply divide floor_divide truncate_divide mod fmod power maximum minimum atan2 hypot equal
not_equal greater greater_equal less less_equal logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
left_shift right_shift"""
REDUCTIONS = "sum max min prod mean any all logsumexp var norm"
ALONG_AN_AXIS = "softmax log_softmax argmax argmin cumsum cumprod sort argsort flip"

for _name in UNARY.split():

    @move(1, _name)
    def _unary(d, op=getattr(ops, _name)):  # noqa: B008
        x = d.operand(_kinds(op))
        return op(DOMAINS[op.name](x) if op.name in DOMAINS and not d.hostile else x)


for _name in BINARY.split():

    @move(6 if _name in ("add", "subtract", "multiply") else 1, _name)
    def _binary(d, op=getattr(ops, _name)):  # noqa: B008
        x = d.operand(_kinds(op))
        scalar = x.dtype.kind in "iuf" and d.one_in(4)
        y = d.pick([2, 1, 0, 3, *([-1, 0.5] if x.dtype.kind == "f" else [])]) if scalar else d.partner(x)
        return op(*d.shuffled([x, y]))


for _name in REDUCTIONS.split():

    @move(5 if _name in ("sum", "max") else 1, _name)
    def _reduction(d, op=getattr(ops, _name)):  # noqa: B008
        x = d.operand(_kinds(op), 1)
        return op(x, _axes(d, x), d.one_in(2))


for _name in ALONG_AN_AXIS.split():

    @move(3 if _name in ("softmax", "argmax") else 1, _name)
    def _along(d, op=getattr(ops, _name)):  # noqa: B008
        x = d.operand(_kinds(op), 1)
        options = {"exclusive": d.one_in(3), "reverse": d.one_in(3)} if op.name.startswith("cum") else {}
        return op(x, _axis(d, x), **options)


@move(5)
def cast(d):
    return d.as_dtype(d.operand("biufc"), d.dtype("biufc"))


@move(1)
def bitcast(d):
    x, d.smooth = d.operand(REAL), False
    x = ops.where(ops.isnan(x), 1, x) if dtypes.is_float(x.dtype) else x  # the bits of a NaN are not promised
    return ops.bitcast(x, f"{d.pick('iu')}{d.pick([x.dtype.itemsize, x.dtype.itemsize, 1])}")


@move(1)
def stop_gradient(d):
    d.smooth = False
    return d.pick([ops.stop_gradient, barrier])(d.operand(ANY))


@move(3)
def where(d):
    x = d.operand(ANY)
    mask = x > 0 if dtypes.kind(x.dtype) in REAL and d.one_in(2) else d.partner(x, dtypes.BOOL)
    return ops.where(mask, *d.shuffled([x, d.partner(x)]))


@move(1)
def clip(d):
    return ops.clip(d.operand(REAL), d.pick([0, None]), d.pick([1, 5]))


@move(3)
def centre(d):
    x = d.operand("f", 1)
    return x - d.pick([ops.mean, ops.max, ops.sum])(x, _axes(d, x), keepdims=True)


@move(7)
def transpose(d):
    x = d.operand(ANY, 2)
    return ops.transpose(x, d.shuffled(range(len(d.shape(x)))))


@move(7)
def reshape(d):
    x = d.operand(ANY, 1)
    axis, rank = _axis(d, x), len(d.shape(x))
    return d.pick(
        [
            lambda: ops.flatten(x, axis),
            lambda: ops.reshape(x, (ops.size(x, axis), -1)),
            lambda: ops.reshape(x, (-1, d.pick([1, 2, 3]))),
            lambda: ops.reshape(x, ops.shape(x)[::-1]),
            lambda: ops.reshape(ops.transpose(x, d.shuffled(range(rank))), ops.shape(x)),
            lambda: ops.expand_dims(x, axis),
            lambda: ops.squeeze(x, [at for at, size in enumerate(d.shape(x)) if size == (1, 1)]),
        ]
    )()


@move(3)
def broadcast(d):
    x = d.operand(ANY, 1)
    if d.one_in(2):
        return ops.tile(x, [d.pick([1, 2, 1, 3, 0]) for _ in d.shape(x)])
    return ops.broadcast_to(x, ops.shape(ops.equal(x, d.partner(x))) if d.one_in(2) else [3, ops.shape(x)])


@move(7)
def slice_(d):
    x = d.operand(ANY, 1)
    axes = d.shuffled(range(len(d.shape(x))))[: d.between(1, 2)]
    steps = [d.pick([1, 1, 2, -1, -3, 5, 2**40]) for _ in axes]
    starts = [d.pick([0, 1, 2, -3, -99] if step > 0 else [-1, -2, 4, 99]) for step in steps]
    stops = [d.pick([2**63 - 1, -1, 3, 17] if step > 0 else [-(2**63), 0, -5]) for step in steps]
    if d.one_in(6):  # from data, which ends a stage
        starts = d.fed(np.array(starts), np.array(starts) + 1)
    part = ops.slice(x, starts, stops, axes, steps)
    return unslice(part, x, starts, stops, axes, steps) if d.one_in(5) and x.dtype.kind == "f" else part


@move(5)
def concatenate(d):
    x = d.operand(ANY, 1)
    axis, shape = _axis(d, x), d.shape(x)
    shape[axis] = d.size(d.one_in(5))
    parts = d.shuffled([x, d.leaf(x.dtype, shape), *[x] * d.pick([0, 0, 0, 1, 1, 16])])
    return ops.concatenate(parts, axis) if not d.one_in(5) else ops.stack([x, ops.flip(x)], axis)


@move(3)
def pad(d):
    x = d.operand("biufc", 1)
    widths = [(d.pick([0, 1, 2, 9]), d.pick([0, 1, 3])) for _ in d.shape(x)]
    mode = d.pick(["constant", "constant", "constant", "reflect", "edge", "wrap"])
    return ops.pad(x, widths, mode, d.leaf(x.dtype, []) if mode == "constant" and d.one_in(2) else None)


@move(3)
def rearrange(d):
    x = d.operand("biufc", 2)
    axis = _axis(d, x)
    return d.pick(
        [
            lambda: ops.roll(x, d.between(-3, 9), axis),
            lambda: d.pick([ops.tril, ops.triu])(x, d.between(-2, 2)),
            lambda: ops.repeat(x, 2, axis),
            lambda: ops.split(x, 2, axis),
            lambda: ops.diagonal(x),
            lambda: x[d.pick([0, -1, 1])],
        ]
    )()


@move(6)
def take(d):
    x = d.operand(ANY, 1)
    axis = _axis(d, x)
    if d.one_in(3):
        shape = d.shape(x)
        shape[axis] = d.size()
        return ops.take_along_axis(x, _indices(d, x, axis, shape), axis)
    indices = _indices(d, x, axis, [d.size(d.one_in(6)) for _ in range(d.pick([1, 0, 2]))])
    return ops.take(x, check_indices(ops.abs(indices) // 2, x, axis) if d.one_in(6) else indices, axis)


@move(3)
def scatter(d):
    x = d.operand(NUMBER, 1)
    axis, shape = _axis(d, x), d.shape(x)
    shape[axis] = d.size()
    indices, updates = _indices(d, x, axis, [shape[axis]]), d.leaf(x.dtype, shape)
    if d.one_in(3):
        return ops.scatter(x, indices, updates, axis, d.pick(["max", "min", "multiply"]))
    return ops.scatter_add(x, indices, updates, axis)


@move(3)
def from_sizes(d):
    x = d.operand(REAL, 1)
    size = ops.size(x, -1)
    return x + ops.cast(d.pick([ops.iota(size), size, size // 2, ops.minimum(size, 3), ops.size(x)]), x.dtype)


@move(2)
def sizes_from_data(d):
    x = d.operand(REAL, 1)
    return d.pick([lambda: ops.boolean_mask(x, x > 0), lambda: ops.argwhere(x), lambda: ops.top_k(x, 1)])()


@move(2)
def complex_numbers(d):
    x = d.operand("f", 1)
    z = ops.complex(x, d.partner(x))
    z = d.pick([lambda: z * z, lambda: ops.fft(z), lambda: ops.conj(z) + 1])()
    return d.pick([ops.real, ops.imag, ops.abs])(z)


@move(12)
def matmul(d):
    x = d.operand("f" if not d.one_in(6) else NUMBER, 1)
    *batch, depth = d.shape(x)
    if batch and d.one_in(4):
        return d.pick([lambda: x @ ops.swapaxes(x, -1, -2), lambda: ops.swapaxes(x, -1, -2) @ x])()
    columns, lead = d.size(d.one_in(2)), batch[:-1] if d.one_in(3) else []
    if d.one_in(3):
        return x @ ops.swapaxes(d.leaf(x.dtype, [*lead, columns, depth]), -1, -2)
    product = x @ d.leaf(x.dtype, [depth] if d.one_in(8) else [*lead, depth, columns])
    return product + d.partner(product) if d.one_in(3) else product


def _dequantized(d, shape, axis):
    dtype = dtypes.as_dtype(d.pick(["int8", "uint8"]))
    own = [] if axis is None else [shape[axis]]
    scale = ops.abs(d.leaf(dtypes.FLOAT32, own))
    zero = d.leaf(dtype, own) if d.one_in(2) else None
    return dequantize(
        d.leaf(dtype, shape), ops.clip(ops.where(scale > 0, scale, 1), 0.01, 2), zero, dtype="float32", axis=axis
    )


@move(2)
def quantised_product(d):
    x, d.smooth = d.as_dtype(d.operand("f", 1), dtypes.FLOAT32), False
    x = _dequantized(d, d.shape(x), None) if d.one_in(2) else x
    return x @ _dequantized(d, [d.shape(x)[-1], d.size(d.one_in(2))], d.pick([None, 1, 0]))


@move(1)
def einsum(d):
    x = d.operand("f", 2)
    equation = d.pick(["...ij,...ij->...i", "...ij,...kj->...ki", "...ij,...ik->...jk"])
    return ops.einsum(equation, x, d.leaf(x.dtype, d.shape(x)))


def _image(d):
    """An input for a convolution or a pooling, its channels, and how a window moves over it."""
    x = d.operand("f", 3)
    if d.one_in(2) or len(d.shape(x)) > 5:
        channels = d.pick([3, 1, 4, 8, 17, 32, 34])
        extents = [(d.between(3, 9), d.between(1, 11)) for _ in range(d.pick([2, 2, 1]))]
        x = d.leaf(x.dtype, [(d.pick([1, 2]), d.pick([2, 1, 3, 0])), channels, *extents])
    spatial = range(len(d.shape(x)) - 2)
    if d.one_in(3):
        return x, d.shape(x)[1], [3 for _ in spatial], {"padding": 1, "strides": 1}
    padding = d.pick([0, 1, "same", [(d.below(2), d.below(2)) for _ in spatial]])
    steps = {name: [d.pick([1, 1, 2, 3]) for _ in spatial] for name in ("strides", "dilations")[: d.between(1, 2)]}
    return x, d.shape(x)[1], [d.pick([2, 1, 3]) for _ in spatial], {"padding": padding, **steps}


@move(5)
def conv(d):
    x, channels, window, geometry = _image(d)
    groups = d.pick([1, 1, 1, 2, channels[0]])
    require(groups and channels[0] % groups == channels[1] % groups == 0)
    filters = groups * d.pick([2, 1, 5, 33] if groups == 1 else [1, 2])
    bias = d.leaf(x.dtype, [filters]) if d.one_in(2) else None
    if d.one_in(5):
        weight = d.leaf(x.dtype, [channels, filters // groups, *window])
        return ops.conv_transpose(x, weight, bias, groups=groups, **geometry)
    weight = d.leaf(x.dtype, [filters, tuple(size // groups for size in channels), *window])
    return ops.conv(x, weight, bias, groups=groups, **geometry)


@move(4)
def pool(d):
    x, _, window, geometry = _image(d)
    if d.one_in(2):
        return ops.max_pool(x, window, ceil_mode=d.one_in(3), **geometry)
    return ops.avg_pool(x, window, ceil_mode=d.one_in(3), count_padding=d.one_in(2), **geometry)


@move(2)
def attention(d):
    query = d.operand("f", 3)
    *batch, queries, width = d.shape(query)
    keys = d.size(d.one_in(3))
    key, value = (d.leaf(query.dtype, [*batch, keys, size]) for size in (width, d.size(d.one_in(3))))
    mask = d.leaf(dtypes.BOOL, [queries, keys]) if d.one_in(3) else None
    return ops.attention(query, key, value, mask, causal=d.one_in(3))


@move(5)
def normalise(d):
    x = d.operand("f", 2)

    def per(axis):
        return d.leaf(x.dtype, [d.shape(x)[axis]])

    return d.pick(
        [
            lambda: ops.layer_norm(x, per(-1), per(-1), epsilon=1e-3),
            lambda: ops.layer_norm(x, axis=_axis(d, x)),
            lambda: ops.rms_norm(x, per(-1)),
            lambda: ops.batch_norm(x, per(1), per(1), per(1), ops.abs(per(1)) + 0.5),
            lambda: ops.group_norm(x, per(1), per(1), groups=d.pick([1, None, 2])),
        ]
    )()


def _step(d, x):
    """A function for a body, which keeps the shape of `x` and captures an outer variable."""
    outer = d.leaf(x.dtype, d.shape(x)[-1:])
    return d.pick(
        [
            lambda y: y * outer + 1,
            lambda y: ops.maximum(y, outer),
            lambda y: y - ops.sum(y * outer),
            lambda y: ops.flip(y),
            lambda y: y,
        ]
    )


@move(2)
def cond(d):
    x = d.operand(REAL)
    flag = d.pick([lambda: d.leaf(dtypes.BOOL, []), lambda: ops.sum(x) > 0, lambda: ops.size(x) > 9])()
    return ops.cond(flag, _step(d, x), _step(d, x), x)


@move(2)
def scan(d):
    rows = d.operand(REAL, 1)
    require(max(d.shape(rows)[0]) < 20)
    start = d.leaf(rows.dtype, d.shape(rows)[1:])
    step = _step(d, start)
    return ops.scan(lambda carry, row: (step(carry) + row, carry * row), start, rows, reverse=d.one_in(3))


@move(2)
def while_loop(d):
    x = d.operand(REAL, 1)
    step, count, grows = _step(d, x), d.fed(np.array(d.below(3)), np.array(d.below(4))), d.one_in(4)

    def body(i, y):
        return i + 1, ops.concatenate([y, step(y)[:1]]) if grows else step(y)

    return ops.call(step, x) if d.one_in(6) else ops.while_loop(lambda i, _: i < count, body, (0, x))[1]


@move(2)
def lists(d):
    x = d.operand(REAL, 2)
    require(max(d.shape(x)[0]) < 20)
    items, ragged = ops.list_unstack(x), ops.make_list([x, x[1:]])
    return d.pick(
        [
            lambda: ops.list_stack(ops.list_set(items, 0, ops.list_get(items, -1))),
            lambda: ops.list_concatenate(ops.list_insert(items, x[0] * 2, 0)),
            lambda: ops.list_concatenate(ragged),
            lambda: ops.cond(ops.sum(x) > 0, lambda: ops.list_get(items, 0), lambda: ops.list_stack(items)[-1] * 2),
            lambda: ops.cond(ops.size(x) > 9, lambda: ops.pad(ops.list_get(items, 0), 1), lambda: x[0]),
            lambda: [ops.iota(ops.size(ops.list_get(ragged, 0)) - ops.size(ops.list_get(ragged, 1)))],
        ]
    )()


def from_sample(d, sample):
    """Rare ops need operands of a special form, which their samples have."""
    d.smooth &= sample.smooth

    def fed(array):
        return d.fed(array, array)

    kwargs = dict(zip(sample.kwargs, map_arrays(fed, sample.kwargs.values()), strict=True))
    return sample.op(*map_arrays(fed, sample.args), **kwargs)


SAMPLED = {}
for _sample in SAMPLES:
    SAMPLED.setdefault(_sample.name, []).append(_sample)
RARE = sorted(name for name, (first, *_) in SAMPLED.items() if name not in MOVES)
RARE += [name for name in RARE if isinstance(SAMPLED[name][0].op, Primitive)]


@move(14)
def sampled(d):
    return from_sample(d, d.pick(SAMPLED[d.pick(RARE)]))
