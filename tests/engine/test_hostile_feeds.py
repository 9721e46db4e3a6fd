"""Feeds and attributes that would take a careless kernel out of its buffers. Every test runs under guard pages."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support import guard_pages
from tests.support.helpers import assert_matches, normal
from unfreeze import ops

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
HUGE = 2**62


@pytest.fixture(autouse=True)
def fenced():
    if not guard_pages.AVAILABLE:
        pytest.skip("needs mprotect")
    with guard_pages.fences():
        yield


def compiled(function, *examples):
    """`function` as a graph with open sizes, and a way to run that."""
    graph = uf.Graph()
    inputs = [graph.placeholder(f"x{n}", a.dtype, [None] * a.ndim) for n, a in enumerate(examples)]
    outputs = function(*inputs)

    def run(*arrays, engine="compiled"):
        return list(graph.run(dict(zip(inputs, arrays, strict=True)), outputs, engine).values())

    return run


def assert_engines_agree(run, *arrays):
    for got, want in zip(run(*arrays), run(*arrays, engine="reference"), strict=True):
        assert_matches(got, want)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_every_length_of_a_vector_tail(dtype):
    def kernels(x):
        return [x * x + x[:, ::-1], ops.max(x, 0), ops.sum(x, 1), ops.transpose(x) + 1, ops.pad(x, 1)]

    run = compiled(kernels, np.zeros((1, 1), dtype))
    for length in range(70):
        assert_engines_agree(run, (3 * normal(3, length)).astype(dtype))


def test_every_remainder_of_a_tile():
    run = compiled(lambda a, b: a @ b, normal(1, 1), normal(1, 1))
    for size in range(35):
        assert_engines_agree(run, normal(size % 13, 5), normal(5, size))


INDEXING = {
    "take": lambda x, i: ops.take(x, i),
    "take by column": lambda x, i: ops.take(ops.transpose(x), i, 1),
    "take_along_axis": lambda x, i: ops.take_along_axis(x, i[:, None], 0),
    "gather_nd": lambda x, i: ops.gather_nd(x, i[:, None]),
    "scatter_add": lambda x, i: ops.scatter_add(x, i, ops.broadcast_to(x[0], (ops.size(i), 3))),
    "gradient of take": lambda x, i: uf.grad(ops.take(x, i), [x]),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "int64") for name in INDEXING), *(("take", dtype.name) for dtype in INTEGERS)]
)
def test_an_index_out_of_range_is_an_error_wherever_it_stands(name, dtype):
    x, limits = normal(5, 3), np.iinfo(dtype)
    run = compiled(INDEXING[name], x, np.zeros(1, dtype))
    for bad in {5, limits.max, limits.max - 4, *([-6, limits.min, limits.min + 2] if limits.min else [])}:
        for place in (0, 9, 18):
            indices = np.ones(19, dtype)
            indices[place] = bad
            for engine in ("compiled", "reference"):
                with pytest.raises(uf.IndexRangeError):
                    run(x, indices, engine=engine)
    assert_engines_agree(run, x, np.arange(19, dtype=dtype) % 5)
    with pytest.raises(uf.IndexRangeError):
        run(x[:0], np.zeros(1, dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_never_traps(dtype):
    limits = np.iinfo(dtype)
    edges = np.array(sorted({limits.min, limits.min + 1, max(limits.min, -1), 0, 1, 7, limits.max}), dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    floors, remainders = compiled(lambda x, y: [x // y, x % y], x, y)(x, y)
    span = limits.max - limits.min + 1
    for a, b, floor, remainder in zip(*(array.tolist() for array in (x, y, floors, remainders)), strict=True):
        assert (floor % span, remainder) == ((a // b % span, a % b) if b else (0, 0))
    others = compiled(lambda x, y: [ops.truncate_divide(x, y), ops.fmod(x, y), x // 0, ops.left_shift(x, y)], x, y)
    assert_engines_agree(others, x, y)


def test_sizes_that_are_divided_by_zero():
    def quotients(x):
        rows, columns = ops.size(x, 0), ops.size(x, 1)
        return [rows // columns, rows % columns, ops.iota(rows // columns), ops.reshape(ops.transpose(x), ops.shape(x))]

    run = compiled(quotients, normal(1, 1))
    for shape in [(7, 2), (7, 0), (0, 0), (0, 3)]:
        assert_engines_agree(run, normal(*shape))


def test_a_bool_whose_byte_is_neither_0_nor_1_is_true():
    mask = np.arange(0, 250, 7, np.uint8).view(bool)
    run = compiled(lambda m: [ops.take(np.float32([5, 6]), ops.cast(m, "int64")), ops.where(m, 1.0, 0.0), ~m], mask)
    for got, want in zip(run(mask), run(mask.view(np.uint8) > 0), strict=True):
        assert_matches(got, want)


EXTREME = {
    "step": lambda x: x[:, :, ::HUGE],
    "step of a step": lambda x: x[:, :, ::HUGE][:, :, ::-HUGE][:, :, ::HUGE],
    "gradient of a step": lambda x: uf.grad(x[:, :, 1 :: -(2**63)], [x]),
    "bounds": lambda x: ops.slice(x, [-(2**63)], [2**63 - 1], [2]),
    "stride": lambda x: ops.max_pool(x, 2, strides=HUGE),
    "stride of a product": lambda x: ops.conv(x, normal(4, 3, 2), strides=HUGE),
    "dilation": lambda x: ops.conv(x, normal(4, 3, 1), dilations=HUGE),
    "shift": lambda x: ops.roll(x, HUGE + 1, 2),
    "diagonal": lambda x: ops.tril(x, HUGE),
}


@pytest.mark.parametrize("name", EXTREME)
def test_extreme_attributes_give_the_right_numbers(name):
    assert_engines_agree(compiled(EXTREME[name], normal(1, 1, 1)), normal(2, 3, 9))


VIEWS = {
    "sum": lambda x, n: ops.sum(ops.broadcast_to(x, (n, n, 4))),
    "flat sum": lambda x, n: ops.sum(ops.reshape(ops.broadcast_to(x, (n, n, 4)), (-1,))),
    "last elements": lambda x, n: ops.reshape(ops.broadcast_to(x, (n + 1, n + 1, 4)), (-1,))[-5:],
    "padding": lambda x, n: ops.pad(x, [(n * n, 0)])[:6],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("planned", [False, True])
def test_a_view_with_more_elements_than_can_be_counted_is_refused(name, planned):
    """It takes no memory, and 2**64 elements would pass for none."""
    x, small, large = normal(4), np.zeros((0, 3), np.uint8), np.zeros((0, 2**32), np.uint8)
    run = compiled(lambda x, empty: VIEWS[name](x, ops.size(empty, 1)), x, small)
    if planned:
        assert_engines_agree(run, x, small)
    with pytest.raises(uf.EngineError, match="fit in memory"):
        run(x, large)


def test_feeding_a_constant_or_an_inner_variable_leaves_no_stale_size():
    graph = uf.Graph()
    shape, x = graph.constant("shape", [2, 6]), graph.placeholder("x", "float32", (None,))
    y = (ops.reshape((x * 2).rename("inner"), shape) + 1).rename("y")
    assert graph.run({"x": normal(12)}, y, "compiled")["y"].shape == (2, 6)
    assert_matches(graph.run({"x": normal(40), "shape": [5, 8]}, y, "compiled")["y"], normal(40).reshape(5, 8) * 2 + 1)
    for feeds in ({"x": normal(12), "shape": [9, 9]}, {"inner": normal(11)}, {"x": normal(12), "shape": [-3, -4]}):
        with pytest.raises(uf.OpError):
            graph.run(feeds, y, "compiled")
