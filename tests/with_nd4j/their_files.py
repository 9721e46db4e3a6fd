"""Graphs that ND4J built and saved open here, and give its results and gradients."""

import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches
from tests.with_nd4j.differences import each
from tests.with_nd4j.namespace_calls import CALLS


def built_by(nd4j, call, path):
    method, arguments = call
    names = nd4j.ask("build", method=method, arguments=arguments)
    nd4j.ask("save", path=path)
    return uf.load(path), names


@pytest.mark.parametrize("call", each("their results", [(call[0], call) for call in CALLS]))
def test_results(call, nd4j, tmp_path):
    graph, names = built_by(nd4j, call, tmp_path / "theirs.fb")
    got = graph.run({}, names["outputs"], "reference")
    for name, want in nd4j.ask("output", names=names["outputs"]).items():
        assert_matches(got[name], want, 1e-4)


@pytest.mark.parametrize("call", each("their gradients", [(call[0], call) for call in CALLS]))
def test_gradients(call, nd4j, tmp_path):
    graph, names = built_by(nd4j, call, tmp_path / "theirs.fb")
    if "loss" not in graph or not names["parameters"]:
        pytest.skip("no float result")
    got = graph.gradients({}, "loss", names["parameters"], engine="reference")
    wanted = nd4j.ask("gradients", loss="loss", names=names["parameters"])
    assert wanted
    for name, want in wanted.items():
        assert_matches(got[name], want, 1e-3)
