"""The quick run of tests/differential, and proof that it reaches every primitive and can fail."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings

import unfreeze as uf
from tests import ROOT
from tests.engine.differential import comparisons, graphs, moves
from tests.engine.differential.oracle import judge
from tests.support.helpers import normal
from unfreeze import ops
from unfreeze.core.op import Primitive
from unfreeze.core.registry import OPS
from unfreeze.engine.compiler import rules
from unfreeze.engine.compiler.ir import values
from unfreeze.formats.onnx.export import target as onnx_target
from unfreeze.formats.samediff import writer
from unfreeze.formats.samediff.export import target as samediff_target

assert writer  # importing it registers its rules
EXCUSED = {"deferred": "only a file reader makes it, and it stands for other ops"}
COMPOSITES = {"conv", "conv_transpose", "max_pool", "avg_pool", "attention", "softmax", "layer_norm", "group_norm"}
COMPOSITES |= {"batch_norm", "rms_norm", "cond", "while_loop", "scan"}


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
)
@given(graphs.cases())
def test_all_ways_to_compute_a_graph_agree(case):
    with tempfile.TemporaryDirectory() as folder:
        for name in comparisons.COMPARISONS:
            comparisons.compare(name, case, Path(folder))


def ops_reached(chosen, seeds):
    """By the graphs that these moves make, their gradients and the bodies of their composites."""
    reached, compute = set(), Primitive._compute
    for case in (graphs.from_seed(seed, [move]) for move in chosen for seed in seeds):
        with mock.patch.object(Primitive, "_compute", lambda op, *args: reached.add(op.name) or compute(op, *args)):
            case.graph.run(case.feeds[0], case.outputs, "reference")
        reached.update(node.op.name for node in case.nodes)
    return reached


def test_every_primitive_is_generated():
    """One that is compiled must come from a move, as a sample has only one shape."""
    primitives = {name for name, op in OPS.items() if isinstance(op, Primitive)} - EXCUSED.keys()
    wanted, reached = (primitives & {*rules.RULES, *moves.MOVES}) | COMPOSITES, set()
    for seed in range(100):  # a move that is named after an op is needed only until that op has been seen
        chosen = [move for name, move in moves.MOVES.items() if name in wanted - reached or name not in OPS]
        reached |= ops_reached([*chosen, moves.take, moves.conv, moves.stop_gradient], [seed])
        if wanted <= reached:
            break
    assert wanted <= reached
    missing = sorted(primitives - reached)
    assert set(missing) <= set(moves.RARE)
    samples = [moves.SAMPLED[name][0] for name in missing]
    reached |= ops_reached([lambda draft, sample=sample: moves.from_sample(draft, sample) for sample in samples], [0])
    assert primitives <= reached


def scaled(function, factor):
    return lambda *args, **kwargs: function(*args, **kwargs) * factor


def wrong_last_bits(site, x):
    factor = values.constant(np.array(1 + 100 * np.finfo(x.dtype).eps, x.dtype))
    return rules.elementwise.mapped("multiply", site, rules.elementwise.mapped("tanh", site, x), factor)


FAULTS = {
    "compiled": mock.patch.dict(rules.RULES, tanh=wrong_last_bits),
    "finite_differences": mock.patch.object(ops.tanh, "gradient", scaled(ops.tanh.gradient, 1.001)),
    "onnx_file": mock.patch.dict(onnx_target.RULES, tanh=lambda target, x: ops.erf(x)),
    "onnx_runtime": mock.patch.dict(onnx_target.RULES, tanh=lambda target, x: target.emit("Tanh", x * 1.001)),
    "fb": mock.patch.dict(samediff_target.RULES, tanh=lambda target, x: ops.erf(x)),
    "ufz": mock.patch.object(uf, "load", lambda path, load=uf.load: shifted(load(path))),
}


def shifted(graph):
    graph["w"].value = np.nextafter(graph["w"].value, np.float32(9))
    return graph


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name, tmp_path):
    def layer(draft):
        return ops.tanh(draft.fed(normal(5, 7), normal(3, 7)) * draft.graph.constant("w", normal(7)))

    case = graphs.from_seed(5, [layer])
    assert comparisons.compare(name, case, tmp_path)
    with FAULTS[name], pytest.raises(AssertionError, match=r"not|changed"):
        comparisons.compare(name, case, tmp_path)


def test_the_oracle_forgives_only_the_elements_that_are_ill_conditioned():
    x = np.float32([[1e6, 0.3, -1e6], [1, 0.3, -1]])

    def rerun():
        return {"y": ops.sum(x, 1)}

    assert judge({"y": np.float32([0.3125, 0.3])}, rerun(), rerun) == "within rounding"
    for wrong in ([0.3, 0.3001], [np.nan, 0.3], [90, 0.3], [0.3]):
        with pytest.raises(AssertionError, match="not"):
            judge({"y": np.float32(wrong)}, rerun(), rerun)


@pytest.mark.skipif(sys.platform == "win32", reason="the tool waits on pipes")
def test_a_long_run_survives_a_crash(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, random\n"
        "seed = random.Random.seed\n"
        "random.Random.seed = lambda self, a=None, *rest: os._exit(9) if a == 71 else seed(self, a, *rest)\n"
    )
    tool, log = ROOT / "tools" / "random_graphs.py", tmp_path / "log"
    command = [sys.executable, tool, "--first-seed=70", "--count=3", "--only=types", f"--log={log}"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 1
    assert "| generate | graphs | 2 |" in done.stdout
    assert "--show 71" in log.read_text()
