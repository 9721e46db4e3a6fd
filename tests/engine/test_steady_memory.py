"""What is alive must level off. These tests count it; benchmarks/steady.py measures resident memory over long runs."""

import gc
import itertools
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.test_compiled_engine import in_new_process
from tests.support.helpers import assert_matches, normal
from tests.support.small_models import tokens, transformer
from unfreeze import ops
from unfreeze.engine import stages
from unfreeze.engine.cpu.runtime import jit, plan


def alive(kind):
    gc.collect()
    return sum(type(item) is kind for item in gc.get_objects())


def growth(work, warm, measured):
    """In bytes that Python and NumPy hold, over the `measured` calls that follow the `warm` ones."""
    numbers = itertools.count()

    def held_after(count):
        for number in itertools.islice(numbers, count):
            work(number)
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 of the attribute names that NumPy makes on the fly
        return tracemalloc.get_traced_memory()[0]

    held_after(warm)
    tracemalloc.start()
    try:
        return -held_after(warm) + held_after(measured)
    finally:
        tracemalloc.stop()


def test_the_measure_sees_a_small_leak():
    kept = []
    assert growth(lambda number: kept.append(np.zeros(8)), 5, 500) > 20_000


@pytest.mark.parametrize(("engine", "runs"), [("compiled", 600), ("reference", 150)])
def test_runs_over_ever_new_shapes_leave_nothing_behind(engine, runs):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None, None))
    y = ops.cumprod(ops.softmax(x) * 2, 1)[:, :3]

    def work(number):
        rows, columns = divmod(number, 50) if number else (50, 50)  # the largest comes first, and sizes the arena
        graph.run({x: np.ones((rows + 2, columns + 3), np.float32)}, y, engine)

    assert growth(work, 50, runs) < 10_000


def test_plans_and_their_code_are_bounded_where_each_size_needs_its_own(monkeypatch):
    monkeypatch.setattr(stages, "_KEPT_PLANS", 3)
    monkeypatch.setattr(jit, "_FUNCTIONS_PER_LIBRARY", 4)
    monkeypatch.setattr(jit, "_KEPT_LIBRARIES", 1)
    graph = uf.Graph()
    x, w = (graph.placeholder(name, "float32", (1, 1, None)) for name in "xw")
    kept, y = x * 3, ops.dilate(x, w[0])  # the length of a window has to be a number
    graph.run({x: normal(1, 1, 20)}, kept, "compiled")
    plans, counts = alive(plan.Plan), []
    for taps in range(2, 14):
        feeds = {x: normal(1, 1, 20), w: normal(1, 1, taps)}
        assert_matches(*(graph.run(feeds, y, engine)[y.name] for engine in ("compiled", "reference")))
        gc.collect()
        counts.append(len(jit._libraries))
    assert alive(plan.Plan) == plans + 3
    assert counts[-1] <= counts[4] + 1
    assert_matches(graph.run({x: normal(1, 1, 20)}, kept, "compiled")[kept.name], normal(1, 1, 20) * 3)


def test_programs_are_bounded_where_each_request_is_new():
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None,))
    results, before = [x + number for number in range(40)], alive(uf.api.execution.Prepared)
    for result in results:
        graph.run({x: [1]}, result)
    assert alive(uf.api.execution.Prepared) == before + 16


@pytest.mark.parametrize("extension", ["onnx", "ufz"])
def test_a_dropped_model_leaves_nothing_behind(tmp_path, extension):
    uf.load(transformer(tmp_path / "first.onnx")).save(path := tmp_path / f"model.{extension}")

    def cycle(number):
        uf.load(path).run(tokens(2, 5), engine="compiled" if extension == "onnx" else "reference")

    plans = alive(plan.Plan)
    assert growth(cycle, 1, 3) < 60_000  # a graph that stayed would take several times that
    assert alive(plan.Plan) == plans


def test_the_gradient_of_a_branch_does_not_keep_its_constants():
    stored = constants_of_a_differentiated_branch()
    gc.collect()
    gc.collect()  # the first pass only frees what the backward bodies were filed under
    assert stored
    assert not any(item() is not None for item in stored)


def constants_of_a_differentiated_branch():
    graph, table = uf.Graph(), normal(200)
    x = graph.placeholder("x", "float32", (200,))
    y = ops.cond(x[0] > 0, lambda: x * table, lambda: x * table * 2)
    graph.gradients({x: table}, y, x, engine="reference")
    bodies = [y._node.attributes[name] for name in ("then", "otherwise")]
    return [weakref.ref(item._array) for body in bodies for item in body.program.stored]


def test_training_from_one_seed_gives_the_same_bits_in_any_process():
    code = """
graph = uf.Graph()
ids = graph.placeholder("ids", "int64", (None, 40))
table, w = (graph.parameter(n, np.random.default_rng(1).random(s, "f4")) for n, s in (("t", (9, 64)), ("w", (64, 64))))
loss = uf.ops.mean(uf.ops.square(uf.ops.dropout(uf.ops.take(table, ids), 0.2, seed=5) @ w))
data = {"ids": np.random.default_rng(2).integers(0, 9, (100, 40))}
uf.Trainer(loss, uf.optim.Adam(0.01), "compiled").fit(data, epochs=2, batch_size=32, seed=3)
print(hashlib.sha256(table.value.tobytes() + w.value.tobytes()).hexdigest())
"""
    runs = [in_new_process(code, UNFREEZE_THREADS=count, PYTHONHASHSEED=count)[-1] for count in ("1", "3")]
    assert runs[0] == runs[1]
