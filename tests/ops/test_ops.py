"""What holds for every op, tried on every sample."""

import dataclasses

import numpy as np
import pytest

import unfreeze as uf
from tests.ops.samples import SAMPLES
from tests.support.helpers import ENGINES, assert_matches
from tests.support.sample_graphs import as_tuple, build, is_float, map_arrays
from unfreeze.core.registry import OPS


def over(samples):
    counts = {}
    ids = [f"{s.name}-{counts.setdefault(s.name, []).append(s) or len(counts[s.name])}" for s in samples]
    return pytest.mark.parametrize("sample", samples, ids=ids)


def arrays_of(sample):
    arrays = []
    map_arrays(arrays.append, [*sample.args, *sample.kwargs.values()])
    return arrays


def is_differentiable(sample):
    return sample.smooth and any(map(is_float, arrays_of(sample))) and any(map(is_float, sample.expected))


every_sample, smooth_samples = over(SAMPLES), over(list(filter(is_differentiable, SAMPLES)))


def assert_expected(results, sample):
    assert len(results) == len(sample.expected)
    for result, expected in zip(results, sample.expected, strict=True):
        assert_matches(result, expected, sample.tolerance)


def test_every_op_has_samples_and_a_docstring():
    assert OPS.keys() - {sample.name for sample in SAMPLES} <= {"deferred"}  # tested with the formats that make it
    assert [name for name, op in OPS.items() if not op.__doc__] == []


@every_sample
def test_on_arrays(sample):
    inputs = []

    def read_only(array):
        inputs.append(array.copy())
        inputs[-1].flags.writeable = False
        return inputs[-1]

    results = as_tuple(sample.op(*map_arrays(read_only, sample.args), **sample.kwargs))
    assert_expected(results, sample)
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(result, array) for result in results for array in inputs)


@every_sample
def test_inferred_types(sample):
    for sizes in ("static", "symbolic", "unknown rank"):
        graph, feeds, outputs = build(sample, sizes)
        named = {f"{name}_{axis}": size for name, array in feeds.items() for axis, size in enumerate(array.shape)}
        for output, expected in zip(outputs, sample.expected, strict=True):
            assert output.dtype == expected.dtype, sizes
            for size, actual in zip(output.shape, expected.shape, strict=True) if output.shape is not None else ():
                formula = {**named, "floordiv": lambda a, b: a // max(b, 1)}
                assert size is None or (size if isinstance(size, int) else eval(size, formula)) == actual, sizes
        assert_expected(list(graph.run(feeds, outputs, engine="reference").values()), sample)


@every_sample
def test_compiled(sample):
    graph, feeds, outputs = build(sample, "symbolic")
    assert_expected(list(graph.run(feeds, outputs, engine="compiled").values()), sample)


def degenerate(sample, reshape):
    """The sample with other tensors for its float or string data, and no expected result."""

    def change(array):
        return reshape(array) if array.ndim and array.dtype.kind not in "biu" else array

    return dataclasses.replace(sample, args=map_arrays(change, sample.args))


@over(list({sample.name: sample for sample in reversed(SAMPLES)}.values()))
def test_empty_and_rank_0_inputs_are_computed_or_refused(sample):
    for reshape in (lambda array: array[:0], lambda array: array[..., :0], lambda array: np.resize(array, ())):
        graph, feeds, outputs = build(sample, "unknown rank")
        feeds = dict(zip(feeds, arrays_of(degenerate(sample, reshape)), strict=True))
        try:
            results = graph.run(feeds, outputs, engine="reference").values()
            typed = build(degenerate(sample, reshape), "static")[2]
        except uf.OpError:
            continue
        for result, output in zip(results, typed, strict=True):
            assert result.dtype == output.dtype
            assert output.shape is None or all(n in (None, m) for n, m in zip(output.shape, result.shape, strict=True))


def check_derivative(graph, feeds, outputs, random):
    """Compares a random vector-Jacobian product with finite differences, and returns its variables."""
    inputs = [name for name, array in feeds.items() if is_float(array)]
    values = graph.run(feeds, outputs, engine="reference")
    cotangents = [random.standard_normal(values[output.name].shape) for output in outputs]
    gradients = uf.grad(list(outputs), inputs, cotangents)
    computed = graph.run(feeds, gradients, engine="reference")

    def projection(name, shift):
        moved = graph.run(feeds | {name: feeds[name] + shift}, outputs, engine="reference")
        return sum(np.vdot(moved[output.name], g) for output, g in zip(outputs, cotangents, strict=True))

    for name, gradient in zip(inputs, gradients, strict=True):
        assert computed[gradient.name].shape == feeds[name].shape
        for _ in range(2):
            direction = random.standard_normal(feeds[name].shape)
            slope = (projection(name, 1e-6 * direction) - projection(name, -1e-6 * direction)) / 2e-6
            assert np.vdot(computed[gradient.name], direction) == pytest.approx(slope, rel=1e-5, abs=1e-6), name
    return gradients


def differentiable_graph(sample, widen):
    """With symbolic sizes, unless the op cannot tell its ranks from those."""
    for sizes in ("symbolic", "static"):
        graph, feeds, outputs = build(sample, sizes, widen)
        if all(output.shape is not None for output in outputs):
            break
    return graph, feeds, [output for output in outputs if is_float(output)]


@smooth_samples
def test_first_and_second_derivatives(sample):
    graph, feeds, outputs = differentiable_graph(sample, widen=True)
    random = np.random.default_rng(0)
    check_derivative(graph, feeds, check_derivative(graph, feeds, outputs, random), random)


@smooth_samples
def test_compiled_gradients(sample):
    graph, feeds, outputs = differentiable_graph(sample, widen=False)
    inputs = [name for name, array in feeds.items() if is_float(array)]
    random = np.random.default_rng(0)
    cotangents = [random.standard_normal(array.shape) for array in sample.expected if is_float(array)]
    want, got = (graph.gradients(feeds, outputs, inputs, cotangents, engine) for engine in ENGINES)
    for name in inputs:
        assert_matches(got[name], want[name], sample.tolerance)
