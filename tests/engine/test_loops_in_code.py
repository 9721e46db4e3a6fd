"""Loops and branches that run without Python, and the loops that keep long attention small."""

import signal

import numpy as np
import pytest

import unfreeze as uf
from tests.support import guard_pages
from tests.support.helpers import agree, assert_matches, normal
from unfreeze import ops
from unfreeze.engine.compiler.passes import long_rows
from unfreeze.engine.cpu.runtime import callback, jit


@pytest.fixture(autouse=True)
def fenced():
    with guard_pages.fences():
        yield


def nested_graph():
    graph = uf.Graph()
    x, start = graph.placeholder("x", "float32", (None, None)), graph.placeholder("start", "float32", ())

    def step(total, row):
        halved = ops.while_loop(lambda v: ops.max(ops.abs(v)) > 0.3, lambda v: v / 2, row + start)
        total = ops.cond(ops.sum(row) > 0, lambda: total + halved, lambda: total)
        return total, total * 2

    return graph, list(ops.scan(step, x[0], x, reverse=True))


def test_nested_loops_and_branches_come_back_to_python_only_for_new_sizes(monkeypatch):
    (graph, outputs), visits, array_at = nested_graph(), [], callback._array_at
    monkeypatch.setattr(callback, "_array_at", lambda *args: visits.append(1) or array_at(*args))
    for shape in ((9, 5), (1, 5), (12, 17), (9, 5)):
        for seed in range(4):
            visits.clear()
            agree(graph, {"x": normal(*shape, seed=seed), "start": np.float32(seed)}, outputs)
        assert not visits or shape[0] == 1  # one row may not have taken both branches yet
    with uf.profile() as profile:
        agree(graph, {"x": normal(9, 5), "start": np.float32(1)}, outputs)
    assert {"control flow", "loops"} <= {event.kind for event in profile.events}
    visits.clear()
    agree(graph, {"x": normal(9, 5), "start": np.float32(1)}, outputs)
    assert not visits


def test_a_failure_inside_a_loop_is_named_and_leaves_the_plan_sound():
    graph = uf.Graph()
    ids, table = graph.placeholder("ids", "int64", (3,)), graph.constant("table", np.float32([1, 2, 4]))
    total, _ = ops.scan(lambda total, i: (total + ops.take(table, i), i), table[0], ids)
    for _ in range(2):
        for _ in range(2):
            assert graph.run({ids: np.array([0, 2, 1])}, total, "compiled")[total] == 8
        with pytest.raises(uf.UnfreezeError, match=r"(?s)scan node.*take node.*7"):
            graph.run({ids: np.array([0, 7, 1])}, total, "compiled")


def test_a_loop_may_use_all_its_iterations_and_no_more():
    graph = uf.Graph()
    n = graph.placeholder("n", "int64", ())
    last = ops.while_loop(lambda i: i < n, lambda i: i + 1, n * 0, max_iterations=5)
    assert [graph.run({n: count}, last, "compiled")[last] for count in (0, 4, 5, 3)] == [0, 4, 5, 3]
    with pytest.raises(uf.UnfreezeError, match="within 5 iterations"):
        graph.run({n: 6}, last, "compiled")


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signal on this platform")
def test_ctrl_c_ends_an_endless_loop():
    graph = uf.Graph()
    n = graph.placeholder("n", "int64", ())
    last = ops.while_loop(lambda i: ops.not_equal(i, n), lambda i: i + 2, n * 0)
    assert graph.run({n: 8}, last, "compiled")[last] == 8
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            graph.run({n: 7}, last, "compiled")
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert graph.run({n: 8}, last, "compiled")[last] == 8


def spelled_out(q, k, v, mask):
    return ops.softmax(q @ ops.transpose(k, (0, 1, 3, 2)) * 0.3 + ops.where(mask, 0, np.float32(-9))) @ v


ATTENTIONS = {
    "causal": lambda q, k, v, mask: ops.attention(q, k, v, causal=True),
    "masked": lambda q, k, v, mask: ops.attention(q, k[:, :1], v[:, :1], mask, softcap=3.0),
    "spelled out": spelled_out,
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_long_attention_and_its_gradients_take_linear_memory(name, monkeypatch):
    monkeypatch.setattr(long_rows, "LONG", 20)
    monkeypatch.setattr(long_rows, "BLOCK", 8)
    graph = uf.Graph()
    q, g = (graph.placeholder(x, "float32", (2, 2, "queries", 4)) for x in "qg")
    k, v = (graph.placeholder(x, "float32", (2, 2, "keys", 4)) for x in "kv")
    mask = graph.placeholder("mask", "bool", (2, 1, 1, "keys"))
    out = ATTENTIONS[name](q, k, v, mask)
    outputs = [out, *uf.grad(ops.sum(out * g), [q, k, v])]

    def feeds(queries, keys):
        lengths = {q: queries, g: queries, k: keys, v: keys}
        arrays = {x: normal(2, 2, length, 4, seed=seed) for seed, (x, length) in enumerate(lengths.items())}
        return arrays | {mask: normal(2, 1, 1, keys) > -1}

    for lengths in ((27, 35), (32, 21)):
        agree(graph, feeds(*lengths), outputs)
    assert graph.explain(feeds(4000, 5000), outputs).arena_bytes < 4000 * 5000 // 4


def test_a_scatter_that_sets_keeps_the_last_update():
    graph = uf.Graph()
    x, ids = graph.placeholder("x", "float32", (None, 11)), graph.placeholder("ids", "int64", (4,))
    outputs = [ops.scatter(x, ids, x[:4] * 2), ops.scatter(x, [3, 0, 3], x[:, :3] + 1, axis=1)]
    feeds = {x: normal(5, 11), ids: np.array([4, 1, -1, 1])}
    agree(graph, feeds, outputs)
    assert not graph.explain(feeds, outputs).fallbacks


@pytest.mark.parametrize(("spatial", "multiplier", "strides"), [((7, 6), 4, 1), ((9,), 3, 2), ((5, 8), 2, 2)])
def test_a_depthwise_convolution_with_several_filters_for_each_channel(spatial, multiplier, strides):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, 5, *spatial))
    weight, bias = normal(5 * multiplier, 1, *[3] * len(spatial)), normal(5 * multiplier)
    agree(graph, {x: normal(2, 5, *spatial)}, [ops.conv(x, weight, bias, groups=5, padding=1, strides=strides)])


def test_a_loop_and_its_gradient_go_forward_once_but_other_recurrences_stay_apart():
    graph = uf.Graph()
    x, w = graph.placeholder("x", "float32", (None, 2, 3)), graph.parameter("w", normal(3, 3))
    start, feeds = x[0], {x: normal(5, 2, 3)}
    last, rows = ops.scan(lambda state, row: (ops.tanh(state @ w + row), state * 2), start, x)
    other, _ = ops.scan(lambda state, row: (ops.tanh(state @ w - row), state * 2), start, x)
    outputs = [last, rows, other, *uf.grad(ops.sum(rows * rows), [x, w])]
    agree(graph, feeds, outputs)
    assert len(graph.explain(feeds, outputs).fallbacks) == 3


@pytest.mark.parametrize("groups", [1, 3, 12])
def test_a_group_norm_of_a_channels_last_image(groups):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, None, 5, 12))
    y = ops.group_norm(ops.transpose(x, (0, 3, 1, 2)), normal(12), normal(12, seed=1), groups=groups)
    agree(graph, {x: normal(2, 7, 5, 12)}, [y, uf.grad(ops.sum(y * normal(2, 12, 7, 5, seed=2)), x)])


def test_layers_that_each_read_their_entry_of_one_input_share_their_kernels():
    def kernels(layers):
        graph = uf.Graph()
        stack, y = graph.placeholder("stack", "float32", (7, None, 9)), graph.placeholder("y", "float32", (9, 9))
        filled, result = stack[::-1, 1:], y
        for layer in range(layers):
            entry = ops.take(filled, layer) if layer % 2 else filled[layer]
            result = ops.tanh(ops.transpose(entry) @ (entry @ result))
        requested = jit.statistics.requested
        agree(graph, {stack: normal(7, 4, 9) / 4, y: normal(9, 9)}, [result, stack[6]])
        return jit.statistics.requested - requested

    assert kernels(3) >= kernels(7)


def test_a_scan_serves_states_and_inputs_with_equal_and_with_unequal_rows():
    graph = uf.Graph()
    x, start = graph.placeholder("x", "float32", (None, None, 8)), graph.placeholder("start", "float32", (None, 8))
    last, sums = ops.scan(lambda state, row: (ops.tanh(state + ops.sum(row, 0)), row * 2), start, x)
    for rows, states in ((3, 3), (5, 3), (1, 1), (4, 4), (1, 4), (3, 3)):
        rows, state = normal(6, rows, 8), normal(states, 8)
        got = graph.run({"x": rows, "start": state}, [last, sums], "compiled")
        for row in rows:
            state = np.tanh(state + row.sum(0))
        assert_matches(got[last.name], state)
        assert_matches(got[sums.name], rows * 2)
