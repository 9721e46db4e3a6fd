"""The way to the first result and to later ones: the choice of engine, stored blueprints, helpers, repeated calls."""

import io
import os
import pickle
import sys

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.test_pipeline import FEEDS, model
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.core.program import Program
from unfreeze.engine import cache, choice, fingerprint, progress
from unfreeze.engine.compiled import CompiledProgram
from unfreeze.engine.cpu import pipeline
from unfreeze.engine.cpu.runtime import helpers, jit, machine_code
from unfreeze.engine.reference import Interpreter


@pytest.fixture
def lowered(monkeypatch):
    """The programs that went through the compiler."""
    programs, make = [], pipeline.make_blueprint
    monkeypatch.setattr(pipeline, "make_blueprint", lambda *args: programs.append(args[0]) or make(*args))
    return programs


def small_graph():
    graph = uf.Graph()
    x, y = (graph.placeholder(name, "float32", (None, 3)) for name in "xy")
    graph.outputs = [ops.tanh(x) - 2 * y]
    return graph, {"x": normal(2, 3), "y": normal(2, 3, seed=1)}


def only(results):
    (array,) = results.values()
    return array


def test_auto_starts_on_numpy_and_compiles_after_the_same_number_of_calls(lowered, monkeypatch):
    monkeypatch.setattr(choice, "_SECONDS_ON_NUMPY", 0)

    def calls_before_compiling():
        graph, feeds = small_graph()
        lowered.clear()
        for count in range(1000):
            assert_matches(only(graph.run(feeds)), np.tanh(feeds["x"]) - 2 * feeds["y"])
            if lowered:
                return count
        pytest.fail("it never compiled")

    assert calls_before_compiling() == calls_before_compiling() > 1


def test_auto_gives_up_on_numpy_within_a_long_loop(lowered, monkeypatch):
    monkeypatch.setattr(choice, "_LONGEST_RUN", 0)
    graph = uf.Graph()
    x = graph.placeholder("x", "int64", (None,))
    total, _ = ops.scan(lambda total, item: (total + item, item), x[0], x)
    assert graph.run({x: np.arange(500_000)}, total)[total] == 499_999 * 250_000
    assert lowered


def test_auto_gives_up_on_numpy_before_a_large_temporary(lowered):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", (None,))
    largest = ops.max(x[:, None] - x[None, :])
    assert graph.run({x: np.arange(5000, dtype="float32")}, largest)[largest] == 4999
    assert lowered


def test_an_equal_program_is_not_lowered_again_and_has_its_own_parameters(stored_blueprints, lowered):
    CompiledProgram(model())(FEEDS)
    count, other, feeds = len(lowered), model(seed=1), [normal(5, 40, 4, 4), np.array([4, 1])]
    for got, want in zip(CompiledProgram(other)(feeds), Interpreter(other)(feeds), strict=True):
        assert_matches(got, want)
    assert len(lowered) == count


def variant(constant=1.0, axis=0, swapped=False, shared=False, names=("a", "b"), dtype="float32", kind="constant"):
    graph = uf.Graph()
    x, y = (graph.placeholder(name, dtype, (size, 3)) for name, size in zip("xy", names, strict=True))
    table = np.ones((100, 3), dtype)
    table[77, 1] = constant
    weight = getattr(graph, kind)("w", table)
    result = ops.cumsum(x - (x if shared else y), axis=axis) + ops.sum(weight)
    return Program([y, x] if swapped else [x, y], [result])


def test_whatever_the_compiler_sees_changes_the_fingerprint(stored_blueprints):
    changes = [{"constant": 2}, {"axis": 1}, {"swapped": True}, {"shared": True}, {"names": ("a", "a")}]
    changes += [{"names": (2, 2)}, {"names": (None, None)}, {"dtype": "float64"}, {"kind": "parameter"}, {}]
    prints = [fingerprint.of_program(variant(**change)) for change in changes]
    assert len(set(prints) - {None}) == len(changes)
    assert prints == [fingerprint.of_program(variant(**change)) for change in changes]


def test_a_users_op_is_never_taken_from_the_cache(stored_blueprints):
    for factor in (2, 3):

        @uf.op
        def scaled(x):
            return x * factor  # noqa: B023

        graph = uf.Graph()
        result = scaled(graph.placeholder("x", "float32", ()))
        assert graph.run({"x": 1}, result, "compiled")[result] == factor


def test_a_stored_blueprint_whose_guards_fail_is_passed_over(stored_blueprints, lowered):
    def run(rows):
        graph = uf.Graph()
        x = graph.placeholder("x", "float32", (None,))
        result = ops.sum(x[:4]) + ops.cast(ops.shape(x[:4])[0], "float32") + ops.sum(ops.reshape(x, (-1, 2))[:, 0])
        array = np.arange(rows, dtype="float32")
        got, want = (graph.run({x: array}, result, engine)[result] for engine in ("compiled", "reference"))
        assert got == want

    for rows in (2, 6, 4):
        run(rows)
    count = len(lowered)
    for rows in (4, 6, 2):
        run(rows)
    assert len(lowered) == count


def test_the_end_of_a_stage_is_stored_and_damage_is_repaired(stored_blueprints, lowered):
    def run():
        graph = uf.Graph()
        x = graph.placeholder("x", "float32", (None,))
        result = ops.sum(ops.iota(ops.cast(ops.sum(x), "int64")))
        lowered.clear()
        assert graph.run({x: np.float32([2, 3])}, result, "compiled")[result] == 10
        return len(lowered)

    cache.directory().mkdir(exist_ok=True)
    before = set(cache.directory().iterdir())
    count = run()
    assert count > 1
    assert run() == 0
    for entry in set(cache.directory().iterdir()) - before:
        if (content := cache.read(entry.name)) and content.startswith(pickle.PROTO):
            entry.write_bytes(entry.read_bytes()[:-1])
    assert (run(), run()) == (count, 0)


def jobs(count):
    texts = [f"define i64 @entry() {{\nret i64 {os.getpid() * 100 + n}\n}}" for n in range(count)]
    return [machine_code.Job(text, True, f"k{n}") for n, text in enumerate(texts)]


def test_helpers_give_the_same_code_as_this_process():
    assert dict(helpers.compiled_by_helpers(jobs(5), 2)) == {
        job: machine_code.for_this_processor(job) for job in jobs(5)
    }


def test_what_helpers_fail_to_do_is_done_here(monkeypatch):
    monkeypatch.setattr(helpers, "_TEXT_WORTH_A_HELPER", 1)
    monkeypatch.setattr(helpers, "_PROGRAM", "pass")
    assert len(set(jit.addresses_of([(job.text, True) for job in jobs(3)]))) == 3


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only_and_is_erased(monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    graph, feeds = small_graph()
    graph.run(feeds, engine="compiled")
    text = stream.getvalue()
    assert text.startswith("\rcompiling: node 1 of 3") and text.endswith(" \r") if is_terminal else not text


def test_a_repeated_call_is_right_for_any_array_and_after_any_edit():
    graph, feeds = small_graph()
    x, y = feeds.values()
    misaligned = np.zeros(25, "uint8")[1:].view("float32").reshape(2, 3)
    frozen = np.broadcast_to(x, x.shape)
    for array in (x, x, x, np.asfortranarray(x), x[::-1], misaligned, frozen, x.astype("float64"), x[:1], x):
        assert_matches(only(graph.run({"x": array, "y": y}, engine="compiled")), np.tanh(np.float32(array)) - 2 * y)
    assert_matches(only(graph.run({"y": x, "x": y})), np.tanh(y) - 2 * x)
    assert not np.shares_memory(only(graph.run(feeds)), only(graph.run(feeds)))
    with pytest.raises(uf.UnfreezeError, match="expected shape"):
        graph.run({"x": x.T, "y": y})
    with uf.profile() as profile:
        graph.run(feeds)
    assert profile.events

    graph.outputs = [graph["x"] + 1]
    assert_matches(only(graph.run(feeds)), x + 1)


def test_a_repeated_call_still_checks_indices():
    graph = uf.Graph()
    result = ops.take(graph.constant("table", normal(4)), graph.placeholder("i", "int64", (1,)))
    for _ in range(3):
        graph.run({"i": np.array([1])}, result, "compiled")
    with pytest.raises(uf.UnfreezeError, match="take node"):
        graph.run({"i": np.array([9])}, result, "compiled")
