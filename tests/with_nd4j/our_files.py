"""ND4J opens the files that we write, and gives our results and gradients."""

import warnings

import numpy as np
import pytest

import unfreeze as uf
from tests.formats.samediff.list_programs import PROGRAMS
from tests.ops.samples import SAMPLES
from tests.support.helpers import assert_matches, normal
from tests.support.sample_graphs import as_tuple, build, map_arrays
from tests.with_nd4j.differences import each
from unfreeze import ops


def save_or_skip(graph, path, outputs=None):
    """Skips what we refuse, and what we warn that SameDiff cannot do."""
    with warnings.catch_warnings(action="error"):
        try:
            graph.save(path, outputs)
        except uf.UnsupportedOpError:
            pytest.skip("refused")
        except UserWarning as warning:
            pytest.skip(f"warned: {str(warning).split(repr(str(path)))[1]}")


@pytest.mark.parametrize("sample", each("our results", [(sample.name, sample) for sample in SAMPLES]))
def test_sample(sample, nd4j, tmp_path):
    graph, feeds, outputs = build(sample, "static")
    save_or_skip(graph, tmp_path / "ours.fb", outputs)
    got = nd4j.run(tmp_path / "ours.fb", feeds, [output.name for output in outputs])
    for output, want in zip(outputs, sample.expected, strict=True):
        assert_matches(got[output.name], want, sample.tolerance)


@pytest.mark.parametrize("program", PROGRAMS)
def test_lists(program, nd4j, tmp_path):
    graph, feeds, want = program()
    graph.save(tmp_path / "ours.fb", ["y"])
    assert_matches(nd4j.run(tmp_path / "ours.fb", feeds, ["y"])["y"], want)


def is_differentiable(sample):
    first = sample.expected[0]
    is_op = sample.name not in ("trained", "low_rank_update")  # these samples edit the graph
    return is_op and sample.smooth and first.dtype in (np.float32, np.float64) and first.size


@pytest.mark.parametrize("sample", each("our gradients", [(s.name, s) for s in SAMPLES if is_differentiable(s)]))
def test_gradient(sample, nd4j, tmp_path):
    graph, parameters = uf.Graph(), []

    def stored(array):
        if array.dtype.kind != "f":
            return graph.constant(f"c{len(graph.variables)}", array)
        parameters.append(f"x{len(parameters)}")
        return graph.parameter(parameters[-1], array)

    kwargs = dict(zip(sample.kwargs, map_arrays(stored, sample.kwargs.values()), strict=True))
    result = as_tuple(sample.op(*map_arrays(stored, sample.args), **kwargs))[0]
    if not parameters:
        pytest.skip("no float input")
    loss = ops.sum(result * normal(*sample.expected[0].shape, dtype=result.dtype)).rename("loss")
    save_or_skip(graph, tmp_path / "ours.fb", [loss])
    wanted = graph.gradients({}, loss, parameters, engine="reference")
    wanted = {name: array for name, array in wanted.items() if array.any()}  # SameDiff gives no zero gradients
    if not wanted:
        pytest.skip("all gradients are zero")
    nd4j.ask("load", path=tmp_path / "ours.fb", feeds={})
    got = nd4j.ask("gradients", loss="loss", names=list(wanted))
    for name, want in wanted.items():
        assert_matches(got[name], want, 1e-3)
