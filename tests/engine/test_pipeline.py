"""The compiler's seams: printed passes and blueprints."""

import gc
import pickle
import re
import weakref

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.test_compiled_engine import in_new_process
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.core.program import Program
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.cpu import pipeline, planning
from unfreeze.engine.cpu.runtime.plan import Plan
from unfreeze.engine.cuda import blueprint as cuda
from unfreeze.engine.reference import Interpreter


def model(seed=0):
    """It has folded, packed and transformed weights, a parameter, an index check, a NumPy step and a loop."""
    graph = uf.Graph()
    x, ids = graph.placeholder("x", "float32", ("batch", 40, 4, 4)), graph.placeholder("ids", "int64", ("n",))
    image = ops.conv(x, normal(32, 40, 3, 3) / 19, padding=1)
    weight = ops.transpose(ops.tanh(graph.constant("w", normal(200, 512)))) / 20
    rows = ops.softmax(ops.reshape(image, (-1, 512)) @ weight + graph.parameter("b", normal(200, seed=seed)))
    rows, mixer = ops.sort(ops.take(rows, ids, axis=0)), graph.constant("mixer", normal(200, 200))
    last, _ = ops.scan(lambda state, row: (ops.tanh(state @ mixer + row), row), rows[0], rows)
    return Program([x, ids], [last, rows])


FEEDS = [normal(3, 40, 4, 4), np.array([2, 0, -1])]
SHAPES = [array.shape for array in FEEDS]


def printed(capsys):
    _, *parts = re.split(r"(?m)^== (\w+) .*\n", capsys.readouterr().err)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def test_every_pass_can_be_printed(monkeypatch, capsys):
    program = model()
    plain = pipeline.make_blueprint(program, SHAPES, References(program), ())
    assert not printed(capsys)
    monkeypatch.setenv("UNFREEZE_PRINT_PASSES", "all")
    assert pipeline.make_blueprint(program, SHAPES, References(program), ()).kernel_words == plain.kernel_words
    texts = printed(capsys)
    assert list(texts) == [run.__name__ for run in pipeline.PASSES]
    assert re.search(r"b\d+: float32\[n0, 200\] = exp\(b\d+\[200\*i0 \+ i1\]\)  # costly, softmax node", texts["lower"])
    assert "index check reads" in texts["fuse"]
    assert "tile of" in texts["write_kernels"]
    assert "define void @entry" in texts["emit_code"]
    assert "slot 0 holds" in texts["plan_memory"]


def test_only_the_named_passes_print_their_result_on_either_back_end(monkeypatch, capsys):
    monkeypatch.setenv("UNFREEZE_PRINT_PASSES", "fuse,write_kernels")
    cuda.Blueprint(model(), SHAPES, "float32")
    texts = printed(capsys)
    assert list(texts) == [run.__name__ for run in cuda.PASSES]
    assert [name for name, text in texts.items() if text] == ["fuse", "write_kernels"]
    assert "threadIdx" in texts["write_kernels"]


def loaded(program, stored):
    return Plan(pickle.loads(stored), References(program), lambda op, constants, attributes: attributes)


@pytest.fixture(scope="module")
def stored():
    program = model()
    return pickle.dumps(pipeline.make_blueprint(program, SHAPES, References(program), ()))


def test_a_blueprint_names_weights_and_nodes_and_holds_none(stored):
    blueprint = pickle.loads(stored)
    code = len(blueprint.measure) + len(blueprint.run) + sum(map(len, blueprint.kernel_words.values()))
    assert len(stored) - code < 10_000  # the smallest weight has 36,000 bytes
    assert b"unfreeze.core.variable" not in stored
    assert (len(blueprint.checks), len(blueprint.fallbacks)) == (2, 2)


def test_a_blueprint_serves_an_equal_program_with_its_own_parameters_and_other_sizes(stored):
    program, feeds = model(seed=1), [normal(5, 40, 4, 4), np.array([4, 1])]
    run, unstored = loaded(program, stored), planning.make_plan(program, SHAPES, lambda op, _, attributes: attributes)
    for got, fresh, want in zip(run(feeds), unstored(feeds), Interpreter(program)(feeds), strict=True):
        assert np.array_equal(got, fresh)
        assert_matches(got, want)
    with pytest.raises(uf.UnfreezeError, match=r"take node.*7"):
        run([feeds[0], np.array([7])])


def test_another_process_loads_a_blueprint_without_lowering_or_compiling(stored, tmp_path):
    (tmp_path / "blueprint").write_bytes(stored)
    want = loaded(model(), stored)(FEEDS)[1]
    code = f"""
from tests.engine.test_pipeline import *
from unfreeze.engine.cpu.runtime import jit
pipeline.PASSES.clear()
plan = loaded(model(), open({str(tmp_path / "blueprint")!r}, "rb").read())
print(plan(FEEDS)[1].tobytes().hex(), jit.statistics.compiled)
"""
    assert in_new_process(code) == [want.tobytes().hex(), "0"]


def test_what_a_packed_weight_was_made_from_is_not_kept():
    program, made = model(), []
    references = References(program)
    note = references.note
    references.note = lambda array, recipe: (made.append((recipe.function, weakref.ref(array))), note(array, recipe))
    pipeline.make_blueprint(program, SHAPES, references, ())
    gc.collect()
    assert [array() for function, array in made if function is np.einsum] == [None]
