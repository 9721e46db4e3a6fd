"""Attention over so many tokens that one head's scores overflow the cache."""

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential.comparisons import compiling
from tests.support import guard_pages
from tests.support.helpers import agree, normal
from unfreeze import ops
from unfreeze.engine.cpu.codegen.target import Target
from unfreeze.engine.cpu.runtime.pool import shared_pool

QUERIES, KEYS = 757, 731


@pytest.fixture(autouse=True)
def two_fenced_threads():
    uf.set_threads(2)
    with guard_pages.fences():
        yield
    uf.set_threads(None)


def heads(queries="queries", keys="keys", batch="batch", dtype="float32"):
    graph = uf.Graph()
    lengths = {"q": queries, "k": keys, "v": keys}
    return graph, *(graph.placeholder(name, dtype, (batch, 2, length, 8)) for name, length in lengths.items())


def feeds(queries=QUERIES, keys=KEYS, batch=2):
    lengths = {"q": queries, "k": keys, "v": keys}
    return {name: normal(batch, 2, length, 8, seed=seed) for seed, (name, length) in enumerate(lengths.items())}


def scores(q, k):
    return q @ ops.transpose(k, (0, 1, 3, 2)) / 3


def divided_last(q, k, v):
    weights = ops.exp(scores(q, k) - ops.max(scores(q, k), -1, keepdims=True))
    return weights @ v / ops.sum(weights, -1, keepdims=True)


SPELLINGS = {
    "plain": ops.attention,
    "causal": lambda q, k, v: ops.attention(q, k, v, causal=True),
    "shared keys": lambda q, k, v: ops.attention(q, k[:, :1], v[:, :1], softcap=3.0),
    "no softmax": lambda q, k, v: ops.tanh(scores(q, k)) @ v / KEYS,
    "divided last": divided_last,
}


@pytest.mark.parametrize("sizes", [(), (QUERIES, KEYS, 2)], ids=["any size", "fixed"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_only_a_block_of_scores_is_stored(name, sizes):
    graph, q, k, v = heads(*sizes)
    mixed = SPELLINGS[name](q, k, v)
    agree(graph, feeds(), [mixed])
    assert graph.explain(feeds(), mixed).arena_bytes < QUERIES * KEYS * 4 * 0.75


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_graph_serves_every_length(dtype):
    graph, q, k, v = heads(dtype=dtype)
    mixed = ops.attention(q, k, v)
    for sizes in ((768, 750, 1), (769, 513, 3), (513, 1030, 2), (800, 800, 0), (512, 600, 1), (1, 900, 2), (5, 3, 2)):
        agree(graph, feeds(*sizes), [mixed])


@pytest.mark.parametrize("host", [Target(16, 32), Target(32, 16), Target(64, 32, cache_bytes=2**21)])
def test_the_tiles_of_other_processors(host):
    graph, q, k, v = heads()
    mixed = ops.attention(q, k, v)
    shared_pool()
    with compiling(False, host, optimised=False):
        agree(graph, feeds(batch=1), [mixed])
        assert graph.explain(feeds(batch=1), mixed).arena_bytes < QUERIES * KEYS * 4 * 0.75


def test_scores_that_others_read_stay_whole():
    graph, q, k, v = heads()
    weights = ops.softmax(scores(q, k))
    mixed = weights @ v
    agree(graph, feeds(), [weights, mixed])
    agree(graph, feeds(), uf.grad(mixed, [q, k, v], [graph.constant("g", normal(2, 2, QUERIES, 8, seed=9))]))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x[:, ::-1],
        lambda x: x[:, :, ::-1],
        lambda x: x[..., ::-1],
        lambda x: x + x[:, :, :1],
        lambda x: x - ops.mean(x, axis=2, keepdims=True),
        lambda x: ops.concatenate([x[:, :, 1:], x[:, :, :1]], axis=2),
        lambda x: ops.take(x, np.arange(QUERIES) // 2, axis=2),
        lambda x: ops.transpose(x, (0, 1, 3, 2)),
        lambda x: ops.cumsum(x, axis=2) / QUERIES,
    ],
)
def test_a_row_that_reads_another_gets_it(between):
    graph, q, k, v = heads(QUERIES, QUERIES, 2)
    for mixed in (ops.softmax(between(scores(q, k))) @ v, between(ops.softmax(scores(q, k))) @ v):
        agree(graph, feeds(keys=QUERIES), [mixed])
