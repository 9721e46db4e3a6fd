"""Plans, fusion, generated kernels, the cache and the threads."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import unfreeze as uf
from tests.support.helpers import assert_matches, normal
from tests.support.small_models import residual_network, tokens, transformer
from unfreeze import ops
from unfreeze.engine.cpu import pipeline
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime import jit


def run(function, *arrays, static=False):
    graph = uf.Graph()
    inputs = [graph.placeholder(f"x{n}", a.dtype, a.shape if static else [None] * a.ndim) for n, a in enumerate(arrays)]
    output = function(*inputs)
    return graph.run(dict(zip(inputs, arrays, strict=True)), output, "compiled")[output.name]


@pytest.fixture(params=[(16, 32), (32, 16), (64, 32)], ids=["128-bit", "256-bit", "512-bit"])
def any_width(request, monkeypatch):
    """LLVM splits or joins vectors to suit the host, so the tiling of every processor runs on each."""
    monkeypatch.setattr(target, "host", lambda: target.Target(*request.param))


def test_a_new_length_or_batch_compiles_and_plans_nothing(tmp_path, monkeypatch):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    graph.unfreeze()
    trainer = uf.Trainer(ops.mean(graph["hidden"][..., 0]), uf.optim.AdamW(), "compiled")
    requested = jit.statistics.requested
    graph.run(tokens(2, 9), engine="compiled")
    trainer.step(tokens(2, 9))
    assert jit.statistics.requested > requested
    requested = jit.statistics.requested
    monkeypatch.setattr(pipeline, "make_blueprint", lambda *args: pytest.fail("the graph was walked again"))
    for feeds in (tokens(2, 10), tokens(1, 1), tokens(7, 64), tokens(1, 33)):
        want = graph.run(feeds, engine="reference")["hidden"]
        assert_matches(graph.run(feeds, engine="compiled")["hidden"], want)
        assert trainer.step(feeds) == pytest.approx(want[..., 0].mean(), abs=1e-5)
    assert jit.statistics.requested == requested


def test_a_size_that_breaks_a_guard_is_an_error_that_names_the_node(tmp_path):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    graph.run(tokens(2, 9), engine="compiled")
    with pytest.raises(uf.OpError, match=r"add node 'x'.*\(2, 65, 32\) and \(64, 32\)"):
        graph.run(tokens(2, 65), engine="compiled")


def test_what_fuses():
    graph, feeds = uf.Graph(), {"x": normal(4, 7, 32)}
    x = graph.placeholder("x", "float32", ("batch", "length", 32))
    dense = ops.gelu(x @ normal(32, 32) + normal(32)) + x
    for output in (dense, ops.softmax(x * 2), ops.layer_norm(x, normal(32), normal(32)), ops.transpose(x + 1)[1:]):
        assert graph.explain(feeds, output).kernels == 1


def test_the_arena_is_reused():
    graph = uf.Graph()
    y = graph.placeholder("x", "float32", (None, 64))
    for layer in range(12):
        y = ops.tanh(y @ normal(64, 64, seed=layer))
    x = normal(4096, 64)
    assert x.nbytes < graph.explain({"x": x}).arena_bytes < 3 * x.nbytes


def test_an_op_without_a_lowering_is_visible_and_its_errors_arrive():
    graph = uf.Graph()
    table = graph.placeholder("table", "complex64", (None,))
    ops.cast(ops.take(table, graph.placeholder("i", "int64", (None,)) - 1).rename("picked"), "float32").rename("y")
    feeds = {"table": np.complex64([1, 2, 3]), "i": [3, 1]}
    assert "take node 'picked'" in graph.explain(feeds).fallbacks
    with pytest.raises(uf.IndexRangeError, match="'picked': index 3"):
        graph.run(feeds | {"i": [4]}, engine="compiled")
    assert graph.run(feeds, engine="compiled")["y"].tolist() == [3, 1]


@pytest.mark.parametrize("dtype", ["complex64", "uint8", "bool"])
def test_a_copy_moves_exactly_its_own_bytes(dtype):
    x = (100 * normal(100_003) ** 2 % 2).astype(dtype)
    assert_matches(run(ops.identity, x), x)


def test_sizes_that_depend_on_data_end_a_stage():
    graph, x = uf.Graph(), normal(12)
    doubled = graph.placeholder("x", "float32", (None,)) * 2
    rows = graph.placeholder("rows", "int64", ())
    (ops.sum(ops.reshape(doubled, (rows + 1, -1)), axis=1) + doubled[0]).rename("y")
    for count in (2, 3, 6):
        got = graph.run({"x": x, "rows": count - 1}, engine="compiled")["y"]
        assert_matches(got, 2 * x.reshape(count, -1).sum(1) + 2 * x[0])


@pytest.mark.usefixtures("any_width")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_across_block_boundaries(dtype):
    graph = uf.Graph()
    a, b = (graph.placeholder(name, dtype, (None, None)) for name in "ab")
    outputs = [a @ b + 1, ops.transpose(ops.transpose(b) @ ops.transpose(a)) + 1]
    for rows, depth, columns in [(5, 3, 2), (1, 1, 1), (97, 513, 33), (7, 1100, 260), (203, 17, 129), (3, 0, 2)]:
        feeds = {"a": normal(rows, depth, dtype=dtype), "b": normal(depth, columns, seed=1, dtype=dtype)}
        for got in graph.run(feeds, outputs, "compiled").values():
            assert_matches(got, feeds["a"] @ feeds["b"] + 1)


@pytest.mark.usefixtures("any_width")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_blocks_whose_width_is_no_power_of_two(dtype):
    columns = 7 * 3 * target.host().vector_bytes // np.dtype(dtype).itemsize
    x, w = normal(40, 300, dtype=dtype), normal(300, columns, dtype=dtype)
    assert_matches(run(lambda x: x @ w + 1, x), x @ w + 1)


@pytest.mark.usefixtures("any_width")
def test_models_at_every_vector_width(tmp_path):
    for write, feeds in [(transformer, tokens(3, 37)), (residual_network, {"image": normal(2, 3, 19, 23)})]:
        graph = uf.load(write(tmp_path / "a.onnx"))
        assert_matches(*graph.run(feeds, engine="compiled").values(), *graph.run(feeds, engine="reference").values())


@pytest.mark.parametrize(("channels", "static"), [(150, True), (600, True), (70, False)])
def test_convolutions_deeper_than_one_block(channels, static):
    x, weight = normal(2, channels, 5, 6), normal(9, channels, 3, 3)
    assert_matches(
        run(lambda x, w: ops.conv(x, w, padding=1), x, weight, static=static), ops.conv(x, weight, padding=1)
    )


@pytest.mark.parametrize(("height", "padding"), [(7, 1), (6, 0), (1, "same"), (5, ((2, 0), (1, 2)))])
@pytest.mark.parametrize("kind", ["constant", "parameter"])
def test_winograd_convolutions_and_their_gradients(height, padding, kind):
    graph, feeds = uf.Graph(), {"x": normal(2, 32, height, 9)}
    feeds["x"][1, 3, 0, 4] = np.nan
    x, weight = (
        graph.placeholder("x", "float32", (None, 32, None, None)),
        getattr(graph, kind)("w", normal(40, 32, 3, 3)),
    )
    y = ops.conv(x, weight, normal(40), padding=padding)
    outputs = [y, uf.grad(y, x, [normal(*graph.run(feeds, y)[y.name].shape)])]
    want = graph.run(feeds, outputs, "reference")
    with uf.profile() as profile:
        for name, got in graph.run(feeds, outputs, "compiled").items():
            assert_matches(got, want[name])
    assert max(event.operations for event in profile.events) <= 2 * 16 * 2 * 4 * 6 * 32 * 40


def test_the_profile_names_what_was_fused_and_what_fell_back(tmp_path):
    graph = uf.Graph()
    dense = ops.relu((graph.placeholder("x", "float32", (None, 4)) @ normal(4, 4)).rename("dense")).rename("active")
    ops.det(dense).rename("volume")
    with uf.profile() as profile:
        graph.run({"x": normal(4, 4)}, engine="compiled")
    kinds = {event.kind: event for event in profile.events}
    assert (kinds["product"].nodes, kinds["product"].operations) == (("matmul node 'dense'", "relu node 'active'"), 128)
    assert kinds["numpy"].nodes == ("det node 'volume'",)
    assert "relu node 'active'" in profile.table()
    profile.save_trace(tmp_path / "trace.json")
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == len(profile.events)


def test_float_remainders_are_exact():
    x, y = (normal(4099, seed=seed) * np.float32(2) ** np.round(12 * normal(4099, seed=seed + 2)) for seed in (0, 1))
    np.testing.assert_array_equal(run(ops.fmod, x, y), np.fmod(x, y))
    np.testing.assert_array_equal(
        run(ops.fmod, x[:, None], np.float32([3, 0.1])), np.fmod(x[:, None], np.float32([3, 0.1]))
    )


def test_long_sums_keep_their_digits():
    x = np.full((2**22, 2), 0.1, np.float32)
    assert_matches(run(lambda x: ops.sum(x, axis=0), x), np.float32([2**22 * np.float32(0.1)] * 2), 1e-7)


@pytest.mark.parametrize(
    ("op", "exact", "ulps"),
    [
        *((ops.exp, np.exp, 1.5), (ops.log, np.log, 1.5), (ops.tanh, np.tanh, 2), (ops.erf, scipy.special.erf, 2)),
        *((ops.expm1, np.expm1, 2), (ops.log1p, np.log1p, 2)),
        *((ops.sin, np.sin, 1), (ops.cos, np.cos, 1), (ops.atan, np.arctan, 1)),
    ],
)
def test_vector_functions_in_ulps(op, exact, ulps):
    x = np.arange(0, 2**32, 1021, dtype=np.uint64).astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        got, want = run(op, x), exact(x.astype(np.float64))
        rounded = want.astype(np.float32)
        finite = np.isfinite(rounded)
        assert np.max(np.abs(got[finite] - want[finite]) / np.spacing(np.abs(rounded[finite]))) <= ulps
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    edges = np.float32(
        [0, -0.0, 1, -1, np.inf, -np.inf, 88.72, 88.73, 2**20, 2**20 + 1, *(np.arange(1, 9) * np.pi / 2)]
    )
    with np.errstate(all="ignore"):
        got, want = run(op, edges), np.float32(exact(edges.astype(np.float64)))
    np.testing.assert_allclose(got, want, rtol=ulps * 2.0**-23)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_many_threads_share_one_graph(tmp_path):
    graph, inputs = uf.load(transformer(tmp_path / "a.onnx")), [tokens(8, 20 + n) for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda feeds: graph.run(feeds, engine="compiled")["hidden"], inputs))
    for feeds, got in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(got, graph.run(feeds, engine="compiled")["hidden"])


PROGRAM = """
import hashlib, os, numpy as np, unfreeze as uf
from unfreeze.engine import fingerprint
from unfreeze.engine.cpu.runtime import jit
fingerprint.of_program = lambda program: None  # as in conftest.py
graph = uf.Graph()
x = graph.placeholder("x", "float32", (None, 300))
y = uf.ops.softmax(x @ uf.ops.transpose(x))
def digest():
    feeds = {x: np.random.default_rng(0).random((200, 300))}
    return hashlib.sha256(graph.run(feeds, y, "compiled")[y.name]).hexdigest()
"""


def in_new_process(code, **settings):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM + code]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_the_disk_cache_is_used_and_repaired(tmp_path):
    def report(folder):
        return in_new_process("print(digest(), jit.statistics.compiled)", UNFREEZE_CACHE_DIR=str(folder))

    digest, compiled = report(tmp_path)
    assert int(compiled) > 2
    assert report(tmp_path) == [digest, "0"]
    first, second, *_ = tmp_path.iterdir()
    first.write_bytes(first.read_bytes()[:-9] + b"damaged!!")
    second.write_bytes(b"")
    assert report(tmp_path) == [digest, "2"]
    assert report(first / "not a folder") == [digest, compiled]


def test_the_bits_do_not_depend_on_the_thread_count():
    assert len({in_new_process("print(digest())", UNFREEZE_THREADS=count)[0] for count in ("1", "2", "5")}) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this platform")
def test_the_pool_survives_fork():
    code = """
import threading
first = digest()
if os.fork() == 0:
    os._exit(0 if digest() == first and threading.active_count() == 2 else 1)
print(os.wait()[1], digest() == first)
"""
    assert in_new_process(code, UNFREEZE_THREADS="2") == ["0", "True"]
