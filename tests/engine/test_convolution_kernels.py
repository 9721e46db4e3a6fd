"""The kernels that only some shapes of convolution get, against sums made tap by tap."""

import random

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.differential.comparisons import compiling
from tests.engine.differential.narrow_layers import correlated
from tests.support import guard_pages
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.engine.compiler.rules import few_filters
from unfreeze.engine.cpu.codegen.target import Target
from unfreeze.engine.cpu.runtime.pool import shared_pool

WINDOWS = [((5, 5), 1, 1), ((3, 7), 1, 2), ((6, 10), 2, 1), ((17,), 1, 1), ((48,), 3, 1), ((2, 3, 3), 1, 1)]


@pytest.mark.parametrize("seed", range(24))
def test_few_filters_under_guard_pages(seed, monkeypatch):
    pick, (window, strides, dilations) = random.Random(seed).choice, WINDOWS[seed % len(WINDOWS)]
    host = Target(*pick([(16, 32), (32, 16), (64, 32)]))
    filters, channels, padding = pick([1, host.lanes // 2]), pick([1, 3, 20]), pick([0, 2])
    x = normal(2, channels, *[7] * (len(window) - 1), window[-1] * dilations + strides * pick([32, 47, 100]))
    x[1, 0, ..., 20] = np.nan  # which must reach no window that does not hold it
    weight, bias, graph = normal(filters, channels, *window), normal(filters), uf.Graph()
    stored = np.moveaxis(x, 1, -1).copy() if pick([0, 1]) else x
    image = graph.placeholder("x", "float32", [n if n == channels else pick([n, None]) for n in stored.shape])
    image = image if stored is x else ops.moveaxis(image, -1, 1)
    settings = {"strides": strides, "padding": padding, "dilations": dilations}
    y = ops.relu(ops.conv(image, pick([graph.constant, graph.parameter])("w", weight), bias, **settings))

    copies, planes = [], few_filters._planes
    monkeypatch.setattr(few_filters, "_planes", lambda *operands: copies.append(1) or planes(*operands))
    shared_pool()
    with compiling(guard_pages.AVAILABLE, host, optimised=seed % 8 == 0):
        got = graph.run({"x": stored}, y, "compiled")[y.name]
    want = correlated(x.astype(float), weight.astype(float), 1, **settings) + bias.reshape(-1, *[1] * len(window))
    assert copies
    assert_matches(got, np.float32(np.maximum(want, 0)))


def test_a_large_image_of_few_channels_is_convolved_directly():
    graph, weight = uf.Graph(), normal(32, 32, 3, 3)
    y = ops.conv(graph.placeholder("x", "float32", (None, 32, None, None)), weight, padding=1)
    for side, multiplications in ((20, 4), (100, 9)):
        x = normal(1, 32, side, side)
        with compiling(False, Target(32, 16), optimised=False), uf.profile() as profile:
            got = graph.run({"x": x}, y, "compiled")[y.name]
        assert_matches(got, np.float32(correlated(x.astype(float), weight.astype(float), 1, 1, 1, 1)))
        assert sum(event.operations for event in profile.events) == 2 * multiplications * side * side * 32 * 32


@pytest.mark.parametrize("seed", range(32))
def test_depthwise_windows_under_guard_pages(seed):
    """Rows may be shorter than the window or longer than a run, and the padding wider than the window."""
    pick = random.Random(seed).choice
    window, host = pick([(3, 3), (5, 5), (1, 4), (7,), (2, 2, 3)]), Target(*pick([(16, 32), (32, 16), (64, 32)]))
    channels, each = pick([2, 16, 35]), pick([1, 1, 3])
    settings = {"strides": pick([1, 2, 3]), "padding": pick([1, 2, 8]), "dilations": pick([1, 2])}
    shortest = [max((taps - 1) * settings["dilations"] + 1 - 2 * settings["padding"], 1) for taps in window]
    weight, bias, graph = normal(channels * each, 1, *window), normal(channels * each), uf.Graph()
    shapes = [(2, channels, *(n + 2 for n in shortest[:-1]), shortest[-1] + more) for more in (0, 1, 17, 70)]
    shapes = pick([shapes, [pick(shapes)]])
    image = graph.placeholder(
        "x", "float32", shapes[0] if len(shapes) == 1 else (None, channels, *[None] * len(window))
    )
    y = ops.relu(
        ops.conv(image, pick([graph.constant, graph.parameter])("w", weight), bias, groups=channels, **settings)
    )
    shared_pool()
    for shape in shapes:
        x = normal(*shape)
        x[1, 0, ..., -1] = np.nan
        with compiling(guard_pages.AVAILABLE, host, optimised=seed % 8 == 0):
            got = graph.run({"x": x}, y, "compiled")[y.name]
        sums = correlated(x.astype(float), weight.astype(float), channels, **settings)
        assert_matches(got, np.float32(np.maximum(sums + bias.reshape(-1, *[1] * len(window)), 0)))


def test_a_depthwise_layer_is_one_kernel_with_its_bias_and_activation():
    graph = uf.Graph()
    image = ops.moveaxis(graph.placeholder("x", "float32", (1, 9, 9, 32)), -1, 1)
    y = ops.moveaxis(ops.relu(ops.conv(image, normal(32, 1, 3, 3), normal(32), padding=1, groups=32)), 1, -1)
    assert graph.explain({"x": normal(1, 9, 9, 32)}, y).kernels == 1
