"""The samples of every op on a GPU."""

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.cuda.emulator.fixtures import cupy as cupy
from tests.ops.samples import SAMPLES
from tests.ops.test_ops import differentiable_graph, is_differentiable
from tests.support.helpers import assert_matches
from tests.support.sample_graphs import build, is_float

PARTS = 4


def share(samples, part, request):
    """The emulator has time for one sample of each op."""
    if not request.node.get_closest_marker("gpu"):
        samples = list({sample.name: sample for sample in reversed(samples)}.values())
    return samples[part::PARTS]


def run_together(cases):
    """Each case is a graph, its feeds and its outputs. All are planned first, for the emulator to compile at once."""
    for graph, feeds, outputs in cases:
        if graph._data.run_counter is None:  # which would count this as a run
            graph.explain(feeds, outputs, device="cuda")
    results = [graph.run(feeds, outputs, device="cuda") for graph, feeds, outputs in cases]
    return [[values[item.name] for item in case[2]] for values, case in zip(results, cases, strict=True)]


def assert_all_match(samples, results, expected):
    failures = []
    for sample, got, want in zip(samples, results, expected, strict=True):
        try:
            for pair in zip(got, want, strict=True):
                assert_matches(*pair, sample.tolerance)
        except AssertionError as error:
            failures.append(f"{sample.name}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("part", range(PARTS))
def test_values(cupy, part, request):
    samples = share(SAMPLES, part, request)
    results = run_together([build(sample, "symbolic") for sample in samples])
    assert_all_match(samples, results, [sample.expected for sample in samples])


@pytest.mark.parametrize("part", range(PARTS))
def test_gradients(cupy, part, request):
    samples, cases, expected = share(list(filter(is_differentiable, SAMPLES)), part, request), [], []
    random = np.random.default_rng(0)
    for sample in samples:
        graph, feeds, outputs = differentiable_graph(sample, widen=False)
        cotangents = [random.standard_normal(array.shape) for array in sample.expected if is_float(array)]
        gradients = uf.grad(outputs, [name for name, array in feeds.items() if is_float(array)], cotangents)
        values = graph.copy().run(feeds, [item.name for item in gradients], "reference")
        cases.append((graph, feeds, gradients))
        expected.append([values[item.name] for item in gradients])
    assert_all_match(samples, run_together(cases), expected)
