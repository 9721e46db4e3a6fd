"""Chains, layouts and sparse rows: each must take effect, and change no result."""

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import agree, assert_matches, normal
from unfreeze import ops


@pytest.fixture(autouse=True)
def two_threads():
    uf.set_threads(2)
    yield
    uf.set_threads(None)


def attention(graph, between=lambda scores: scores):
    q, k, v = (
        ops.transpose(graph.placeholder(name, "float32", ("batch", "length", 6, 8)), (0, 2, 1, 3)) for name in "qkv"
    )
    weights = ops.softmax(between(q @ ops.transpose(k, (0, 1, 3, 2)) / 3))
    return weights, weights @ v


def heads(batch, length):
    return {name: normal(batch, length, 6, 8, seed=seed) for seed, name in enumerate("qkv")}


def test_attention_is_one_kernel_that_holds_the_scores_of_one_head_a_thread():
    graph = uf.Graph()
    _, mixed = attention(graph)
    summary = graph.explain(heads(8, 200), mixed)
    assert summary.kernels == 1
    assert summary.arena_bytes < 8 * 6 * 200 * 200 * 4 / 5
    for shape in ((8, 200), (1, 1), (3, 37), (0, 5), (2, 0)):
        agree(graph, heads(*shape), [mixed])


def test_a_chain_keeps_what_others_read_and_has_gradients():
    graph = uf.Graph()
    weights, mixed = attention(graph)
    cotangent = graph.placeholder("g", "float32", ("batch", 6, "length", 8))
    outputs = [weights, mixed, *uf.grad(mixed, [graph[name] for name in "qkv"], [cotangent])]
    for batch, length in ((3, 37), (2, 7)):
        agree(graph, heads(batch, length) | {"g": normal(batch, 6, length, 8, seed=9)}, outputs)


@pytest.mark.parametrize(
    "between",
    [
        lambda scores: scores[::-1],
        lambda scores: scores[:, ::-1],
        lambda scores: scores + scores[:1],
        lambda scores: scores - ops.mean(scores, axis=1, keepdims=True),
        lambda scores: ops.concatenate([scores[:, 1:], scores[:, :1]], axis=1),
        lambda scores: ops.take(scores, np.array([5, 0, 0, 2, 1, 3]), axis=1),
        lambda scores: ops.reshape(ops.transpose(scores, (1, 0, 2, 3)), ops.shape(scores)),
        lambda scores: scores @ scores[::-1],
        lambda scores: ops.transpose(scores, (0, 1, 3, 2)),
    ],
)
def test_a_chain_ends_where_one_matrix_reads_another(between):
    graph = uf.Graph()
    agree(graph, heads(4, 19), [attention(graph, between)[1]])


@pytest.mark.parametrize("channels", [(16, 32), (5, 12), (24, 3)])
def test_joins_slices_and_gathers_stay_channels_last(channels):
    graph, total = uf.Graph(), sum(channels)
    x = graph.placeholder("x", "float32", ("batch", 4, 9, 9))
    joined = ops.concatenate([ops.relu(ops.conv(x, normal(n, 4, 3, 3), padding=1)) for n in channels], axis=1)
    picked = ops.tanh(ops.take(joined[:, 2:], np.array([0, 0, 8, 3]), axis=2))
    picked = ops.pad(picked[..., 1:], ((0, 0), (0, 0), (0, 0), (1, 0)))
    y = ops.conv(picked, normal(16, total - 2, 1, 1))
    feeds = {"x": normal(2, 4, 9, 9)}
    with uf.profile() as profile:
        graph.run(feeds, y, "compiled")
    assert "pack" not in {event.kind for event in profile.events}
    agree(graph, feeds, [y, joined, *uf.grad(y, [x], [graph.constant("g", normal(2, 16, 4, 9))])])


@pytest.mark.parametrize("window", [3, 5, 7, 9])
def test_depthwise_windows_of_any_size(window):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("batch", 43, "height", "width"))
    y = ops.conv(x, normal(43, 1, window, window), padding=window // 2, groups=43)
    agree(graph, {"x": normal(2, 43, 8, 11)}, [y])


@pytest.mark.parametrize("optimizer", [uf.optim.AdamW(lr=0.1, weight_decay=0.1), uf.optim.SGD(0.1, momentum=0.9)])
def test_rows_that_a_batch_does_not_name_have_no_gradient_but_still_decay(optimizer):
    tables = []
    for engine in ("compiled", "reference"):
        graph = uf.Graph()
        table = graph.parameter("table", normal(9000, 33))
        rows = ops.take(table, graph.placeholder("ids", "int64", ("batch", "length")), axis=0)
        trainer = uf.Trainer(ops.sum(ops.tanh(rows) * normal(33, seed=1)), optimizer, engine, clip_norm=3)
        for ids in ([[3, 3, 8999], [-1, 0, 3]], [[5]], np.zeros((2, 0), int), [[7, 7, 7, 7]]):
            trainer.step({"ids": ids})
        tables.append(table.value)
    assert_matches(*tables)


def test_the_gradient_of_a_large_table_is_dense_for_the_caller():
    graph = uf.Graph()
    table = graph.parameter("table", normal(9000, 32))
    rows = ops.take(table, graph.placeholder("ids", "int64", ("n",)), axis=0)
    for ids in ([1, 2, 2], [8000, 1, 4]):
        cotangent, want = normal(3, 32, seed=ids[0]), np.zeros((9000, 32), np.float32)
        np.add.at(want, ids, cotangent)
        assert_matches(graph.gradients({"ids": ids}, [rows], [table], [cotangent], "compiled")["table"], want)


@pytest.mark.parametrize("rows", [1024, 1091, 5, 0])
def test_tall_columns_are_summed_in_blocks_without_losing_digits(rows):
    graph = uf.Graph()
    total = ops.sum(graph.placeholder("x", "float32", ("rows", 37)), axis=0)
    assert graph.explain({"x": normal(2000, 37)}, total).kernels == 2
    x = normal(rows, 37)
    x[:1], x[-1:] = 3e7, -3e7
    assert_matches(graph.run({"x": x}, total, "compiled")[total.name], x.sum(0, np.float64).astype(np.float32))


def test_a_loop_packs_a_trained_weight_anew_in_each_call_but_not_in_each_iteration():
    graph = uf.Graph()
    w, xs = graph.parameter("w", normal(40, 40) / 7), graph.placeholder("xs", "float32", ("steps", "batch", 40))

    def step(state, x):
        state = ops.tanh(state @ w + (x @ ops.transpose(state) @ state) / 40)
        return state, state

    _, states = ops.scan(step, xs[0], xs)
    outputs = [states, *uf.grad(states, [w], [ops.cos(xs)])]
    for steps, batch in ((5, 3), (4, 17)):
        w.value = normal(40, 40, seed=steps) / 7
        agree(graph, {"xs": normal(steps, batch, 40)}, outputs)


def test_a_call_on_a_scalar_is_made_once_and_not_for_each_element():
    graph, feeds = uf.Graph(), {"x": normal(99, dtype=np.float64), "s": np.float64(0.3)}
    x, s = graph.placeholder("x", "float64", ("n",)), graph.placeholder("s", "float64", ())
    assert graph.explain(feeds, x * (s + 1)).kernels == 1
    y = x * ops.exp(s)
    assert graph.explain(feeds, y).kernels == 2
    agree(graph, feeds, [y])
