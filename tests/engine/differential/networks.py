"""Random stacks of real layers. `python -m tests.engine.differential.networks FIRST COUNT` tries many."""

import itertools
import random
import sys

import numpy as np

import unfreeze as uf
from tests.engine.differential.comparisons import compiling
from tests.support import guard_pages
from tests.support.helpers import assert_matches
from unfreeze import ops
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime.pool import shared_pool


class Network:
    """Each layer takes and gives `(batch, channels, *spatial)`."""

    def __init__(self, seed):
        self.graph, self.pick, self.numbers = uf.Graph(), random.Random(seed).choice, np.random.default_rng(seed)
        self._names = (f"w{number}" for number in itertools.count())

    def weight(self, *shape):
        array = self.numbers.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        return self.pick([self.graph.parameter, self.graph.constant])(next(self._names), array)

    def _window(self, x):
        groups = self.pick([n for n in (1, 1, 2, 4, x.shape[1]) if x.shape[1] % n == 0])
        window = [self.pick([1, 2, 3, 4, 5]) for _ in x.shape[2:]]
        settings = {"groups": groups, "strides": self.pick([1, 1, 2]), "dilations": self.pick([1, 1, 1, 2])}
        return window, settings | {"padding": self.pick([0, 1, 2, "same"])}

    def conv(self, x):
        window, settings = self._window(x)
        filters = settings["groups"] * self.pick([1, 2, 4, 5])
        weight = self.weight(filters, x.shape[1] // settings["groups"], *window)
        return ops.conv(x, weight, self.pick([None, self.weight(filters)]), **settings)

    def conv_transpose(self, x):
        window, settings = self._window(x)
        return ops.conv_transpose(x, self.weight(x.shape[1], self.pick([1, 2, 4]), *window), **settings)

    def crop(self, x):
        return x[..., self.pick([slice(None, -1), slice(1, None), slice(None, None, 2), slice(None, None, -1)])]

    def pad(self, x):
        return ops.pad(x, [(0, 0), (0, 0), *[(self.pick([0, 2]), 1) for _ in x.shape[2:]]])

    def pool(self, x):
        return ops.avg_pool(x, self.pick([2, 3]), strides=self.pick([1, 2]), padding=self.pick([0, 1]))

    def dense(self, x):
        return ops.moveaxis(
            ops.moveaxis(x, 1, -1) @ ops.transpose(self.weight(self.pick([4, 8, 17]), x.shape[1])), -1, 1
        )

    def attend(self, x):
        rows = ops.moveaxis(x, 1, -1)
        return ops.moveaxis(ops.softmax(rows @ ops.moveaxis(rows, -1, -2) / x.shape[1]) @ rows, -1, 1)

    def gate(self, x):
        return x * ops.sigmoid(ops.mean(x, range(2, len(x.shape)), keepdims=True))

    def activate(self, x):
        return self.pick([ops.tanh, ops.gelu, ops.silu])(x)

    def join(self, x):
        return ops.concatenate([x, ops.tanh(x)], 1)

    def stack(self, x):
        others = [self.conv_transpose, self.pad, self.pool, self.dense, self.attend, self.gate, self.join]
        for _ in range(self.pick([2, 3, 4])):
            layer = self.pick([self.conv, self.conv, self.conv, self.crop, self.crop, self.activate, *others])
            try:
                smaller = layer(x)
            except uf.OpError:  # the window does not fit
                continue
            x = smaller if 0 not in smaller.shape else x
        return self.activate(x)


def compare(seed):
    network = Network(seed)
    graph, pick = network.graph, network.pick
    shape = (pick([3, 4, 8]), *pick([(49,), (12,), (7, 6), (5, 9)]))
    x = graph.placeholder("x", "float32", (pick(["batch", 2]), *shape))
    y = network.stack(x)
    feeds = {"x": network.numbers.standard_normal((2, *shape), np.float32)}
    loss = ops.sum(y * network.numbers.standard_normal((2, *y.shape[1:]), np.float32))
    outputs = [y, *uf.grad(loss, [x, *(graph[name] for name in graph.extract([y]).parameters)])]
    shared_pool()
    with compiling(guard_pages.AVAILABLE, target.host(), optimised=False):
        got = graph.run(feeds, outputs, "compiled")
    for name, want in graph.run(feeds, outputs, "reference").items():
        assert_matches(got[name], want, 1e-4)


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        print(number, end=" ", flush=True)
        compare(number)
