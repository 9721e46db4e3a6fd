"""Kernels whose work is in their indices: short rows, strides, joins and divisions by sizes. NumPy is the judge."""

import ctypes

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential.comparisons import compiling
from tests.support import guard_pages
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.core import sizes
from unfreeze.engine.cpu.codegen import arithmetic, strides
from unfreeze.engine.cpu.codegen.builder import Builder, Register
from unfreeze.engine.cpu.codegen.target import Target
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.cpu.runtime.pool import shared_pool

HOSTS = [Target(16, 32), Target(32, 16), Target(64, 32)]


def fenced(graph, feeds, y, host):
    shared_pool()
    with compiling(guard_pages.AVAILABLE, host, optimised=False):
        return graph.run(feeds, y, "compiled")[y.name]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
@pytest.mark.parametrize("width", [2, 3, 6])
def test_short_rows_are_read_and_written_by_whole_vectors(width, dtype, host):
    graph = uf.Graph()
    y = graph.placeholder("x", dtype, (None, width))[:, ::-1]
    for rows in (1, 16, 48, 300):
        x = (np.maximum(normal(rows, width), 0) * 20).astype(dtype)
        np.testing.assert_array_equal(fenced(graph, {"x": x}, y, host), x[:, ::-1])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("step", [2, 4, 7, 8])
def test_a_strided_read_may_end_at_the_last_element(step, host):
    graph = uf.Graph()
    y = graph.placeholder("x", "float32", (None,))[::step]
    for count in (1, 16, 64, 77):
        x = normal(step * (count - 1) + 1)
        np.testing.assert_array_equal(fenced(graph, {"x": x}, y, host), x[::step])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("width", [4, 38, 64])
def test_a_join_along_the_row_is_one_kernel_with_the_work_before_it(width, host):
    graph = uf.Graph()
    weights = ops.softmax(graph.placeholder("x", "float32", (None, width)))
    y = ops.concatenate([-weights[:, width // 2 :], weights, weights[:, :1]], 1)
    x = normal(37, width)
    want = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_matches(fenced(graph, {"x": x}, y, host), np.hstack([-want[:, width // 2 :], want, want[:, :1]]))
    assert graph.explain({"x": x}, y).kernels == 1


@pytest.mark.parametrize("width", [3, 40])
def test_a_shift_by_a_row_waits_for_that_row(width):
    graph = uf.Graph()
    weights = ops.softmax(graph.placeholder("x", "float32", (3000, width)))
    y = weights + ops.pad(weights, [(0, 1), (0, 0)])[1:]
    x = normal(3000, width)
    want = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    assert_matches(fenced(graph, {"x": x}, y, HOSTS[2]), want + np.pad(want, [(0, 1), (0, 0)])[1:])


@pytest.mark.parametrize("host", HOSTS)
def test_flattened_heads_with_biases_are_joined(host):
    graph, shapes = uf.Graph(), [(2, 20, 51), (2, 7, 34), (2, 1, 3)]
    feeds = {f"x{number}": normal(*shape) for number, shape in enumerate(shapes)}
    heads = [graph.placeholder(name, "float32", x.shape) + x[0, 0] for name, x in feeds.items()]
    y = ops.concatenate([ops.reshape(head, (2, -1)) for head in heads], 1)
    want = np.hstack([(x + x[0, 0]).reshape(2, -1) for x in feeds.values()])
    np.testing.assert_array_equal(fenced(graph, feeds, y, host), want)


def test_a_division_by_its_reciprocal_is_exact():
    code, (x, y) = Builder(), (Register("i64", 1, name) for name in ("%x", "%y"))
    division = sizes.as_atom((sizes.symbol("a") - sizes.symbol("b")) // sizes.symbol("c"))
    quotient = arithmetic.size_call(code, division, [x, y], arithmetic.reciprocal(code, y))
    text = "\n".join(["define i64 @entry(i64 %x, i64 %y) {", code.text(), f"ret {quotient}", "}", *code.declarations])
    divide = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(jit.address_of(text))
    for divisor in (1, 2, 3, 7, 641, 2**31 - 1, 2**32, 2**32 + 1, 2**62 + 1, 2**63 - 1):
        multiples = [times * divisor for times in (0, 1, 5, (2**63 - 1) // divisor, -1, -(2**63 // divisor))]
        for dividend in (multiple + step for multiple in multiples for step in (-1, 0, 1)):
            assert not -(2**63) <= dividend < 2**63 or divide(dividend, divisor) == dividend // divisor


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_a_transposed_read_goes_by_blocks(order, is_static, host, monkeypatch):
    turns, emit = [], strides.emit_transpose
    monkeypatch.setattr(strides, "emit_transpose", lambda *operands: turns.append(1) or emit(*operands))
    shapes = [(13, 37, 150), (16, 256, 32), (1, 1, 1), (3, 0, 5), (2, 130, 3)]
    for served in [[shape] for shape in shapes[:2]] if is_static else [shapes]:
        graph, declared = uf.Graph(), served[0] if is_static else ("a", "b", "c")
        other = graph.placeholder("other", "float32", [declared[axis] for axis in order])
        y = ops.transpose(graph.placeholder("x", "float32", declared), order) * other + other
        for shape in served:
            x, other = normal(*shape), normal(*(shape[axis] for axis in order), seed=1)
            got = fenced(graph, {"x": x, "other": other}, y, host)
            np.testing.assert_array_equal(got, x.transpose(order) * other + other)
    assert turns


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("shape", [(192, 32), (64, 48), (70, 33)])
def test_a_transposed_weight_is_packed(shape, host):
    graph, weight, x = uf.Graph(), normal(*shape), normal(9, shape[1])
    y = graph.placeholder("x", "float32", (None, shape[1])) @ ops.transpose(graph.parameter("w", weight))
    assert_matches(fenced(graph, {"x": x}, y, host), np.float32(x.astype(float) @ weight.T))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, False), (True, True)])
def test_running_totals_need_no_numpy(axis, exclusive, reverse, dtype):
    graph = uf.Graph()
    x = graph.placeholder("x", dtype, (None, None, None))
    for op, accumulate, start in ((ops.cumsum, np.cumsum, 0), (ops.cumprod, np.cumprod, 1)):
        y = op(x, axis, exclusive=exclusive, reverse=reverse)
        for shape in ((5, 9, 70), (1, 1, 1), (2, 0, 3)):
            given = (normal(*shape) * 1.2).astype(dtype)
            terms = np.moveaxis(given, axis, 0)[:: -1 if reverse else 1].astype(
                "float64" if dtype == "float32" else dtype
            )
            totals = accumulate(np.insert(terms, 0, start, 0), 0, terms.dtype)
            want = np.moveaxis((totals[:-1] if exclusive else totals[1:])[:: -1 if reverse else 1], 0, axis)
            np.testing.assert_array_equal(fenced(graph, {"x": given}, y, HOSTS[axis]), want.astype(dtype))
        assert not graph.explain({"x": given}, y).fallbacks


TABLE = np.int64([3, 0, 9, 4, 4, 7])
INDICES = {
    "from a table": (lambda m, i: m.take(TABLE, i), 1),
    "a sum": (lambda m, i: m.take(TABLE // 3, i) * 2 + m.where(i > 2, 1, 0), 1),
    "a choice": (lambda m, i: m.where(i > 2, m.maximum(m.take(TABLE - 5, i), 0), 9 - m.take(TABLE, i)), 1),
    "from the end": (lambda m, i: m.take(TABLE - 5, i), 2),
    "padded": (lambda m, i: m.pad(m.take(TABLE + 1, i), 1) - 1, 2),
}


@pytest.mark.parametrize("name", INDICES)
def test_only_an_index_that_may_be_out_of_range_is_checked(name):
    (build, checks), graph = INDICES[name], uf.Graph()
    y = ops.take(graph.placeholder("x", "float32", (None,)), build(ops, graph.placeholder("i", "int64", (None,))))
    feeds = {"x": normal(10), "i": np.arange(600) % 6}
    with compiling(False, HOSTS[1], optimised=False), uf.profile() as profile:
        np.testing.assert_array_equal(graph.run(feeds, y, "compiled")[y.name], feeds["x"][build(np, feeds["i"])])
    assert sum(event.kind == "index check" for event in profile.events) == checks
    with pytest.raises(uf.UnfreezeError, match="out of range"):
        graph.run(feeds | {"x": normal(build(np, feeds["i"]).max())}, y, "compiled")


def test_an_index_that_has_wrapped_round_is_checked():
    graph = uf.Graph()
    wrapped = ops.cast(ops.take(TABLE, graph.placeholder("i", "int64", (None,))) + 2**31, "int32")
    y = ops.take(normal(10), ops.cast(wrapped, "int64") - 2**31)
    with pytest.raises(uf.UnfreezeError, match="out of range"):
        fenced(graph, {"i": np.arange(6)}, y, HOSTS[1])


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("run", [3, 10, 26, 2100])
def test_a_row_of_equal_runs(run, host):
    graph = uf.Graph()
    placeholder, x = graph.placeholder("x", "float32", (3, None, run)), normal(3, 5, run)
    merged = ops.reshape(ops.transpose(placeholder, (1, 0, 2)), (-1, 3 * run))
    for y, want in (
        (ops.tile(placeholder, (1, 2, 4)), np.tile(x, (1, 2, 4))),
        (ops.tile(placeholder[0, 0], (4,)), np.tile(x[0, 0], 4)),
        (ops.repeat(placeholder[..., :7], 10, axis=2), np.repeat(x[..., :7], 10, 2)),
        (merged * 2, np.hstack(list(x)) * 2),
    ):
        np.testing.assert_array_equal(fenced(graph, {"x": x}, y, host), want)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_among_many_indices_the_first_bad_one_is_named(dtype, host):
    graph, x = uf.Graph(), normal(101, 50)
    y = ops.take_along_axis(graph.constant("x", x), graph.placeholder("places", dtype, (101, None)), 1)
    places = np.random.default_rng(0).integers(0 if dtype == "uint8" else -50, 50, (101, 45)).astype(dtype)
    np.testing.assert_array_equal(fenced(graph, {"places": places}, y, host), np.take_along_axis(x, places, 1))
    for where, index in (((100, 44), 50), ((70, 3), 123), ((0, 0), 77)):
        places[where] = index
        with pytest.raises(uf.OpError, match=rf"\b{index}\b"):
            fenced(graph, {"places": places}, y, host)
