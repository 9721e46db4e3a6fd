"""Random layers with narrow weights or activations, judged by NumPy in float64 and int64.

`python -m tests.engine.differential.narrow_layers FIRST COUNT` tries many.
"""

import itertools
import random
import sys

import ml_dtypes
import numpy as np

import unfreeze as uf
from tests.engine.differential.comparisons import compiling
from tests.support import guard_pages
from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime.pool import shared_pool
from unfreeze.ops.quantized.quantization import accumulator, dequantize, quantize, unpack_fields

TARGETS = [
    *[target.host()] * 4,
    target.Target(64, 32),
    target.Target(16, 16, target.host().family),
    target.Target(32, 16, byte_dot=np.dtype("uint8")),  # VNNI's and sdot's arithmetic, in portable code
    target.Target(16, 32, byte_dot=np.dtype("int8")),
]
SIZES = (1, 2, 3, 5, 8, 16, 17, 31, 48, 64, 67, 130)


def correlated(x, weight, groups, strides, padding, dilations):
    """A convolution, tap by tap."""
    x = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * (x.ndim - 2)])
    places = [
        (n - (taps - 1) * dilations - 1) // strides + 1 for n, taps in zip(x.shape[2:], weight.shape[2:], strict=True)
    ]
    total = 0
    for tap in np.ndindex(weight.shape[2:]):
        seen = x[..., *(slice(t * dilations, None, strides) for t in tap)][..., *map(slice, places)]
        filters = weight[..., *tap].reshape(groups, -1, weight.shape[1])
        total = total + filters @ seen.reshape(len(x), groups, weight.shape[1], -1)
    return total.reshape(len(x), -1, *places)


class Layers:
    """A tensor is a variable and its exact value. Each kind of layer gives such pairs, with an allowed error."""

    def __init__(self, seed):
        self.graph, self.pick, self.numbers = uf.Graph(), random.Random(seed).choice, np.random.default_rng(seed)
        self.feeds, self._names = {}, (f"v{number}" for number in itertools.count())

    def fed(self, array):
        self.feeds[name := next(self._names)] = array
        first = [self.pick([None, extent]) for extent in array.shape[:1]]
        return self.graph.placeholder(name, array.dtype, (*first, *array.shape[1:]))

    def held(self, array):
        """Mostly a constant."""
        if self.pick(range(6)):
            return self.graph.constant(next(self._names), array)
        self.feeds[name := next(self._names)] = array
        return self.graph.placeholder(name, array.dtype, array.shape)

    def floats(self, *shape):
        array = self.numbers.standard_normal(shape, np.float32)
        return self.fed(array), array.astype(np.float64)

    def levels(self, dtype, shape, limits=None):
        """Evenly spread, or all at the ends of their range, where sums saturate or overflow if they can."""
        low, high = limits or dtypes.integer_limits(dtype)
        spread = self.numbers.integers(low, high + 1, shape)
        ends = self.numbers.choice(self.pick([[low, high], [high], [low]]), shape)
        return np.array(self.pick([spread, spread, ends])).astype(dtype)

    def quantised(self, dtype, shape, axis, store, block=0, scaled=True):
        dtype = dtypes.as_dtype(dtype)
        levels = self.levels(dtype, shape, self.pick([None, (-64, 64)]) if dtype == "int8" else None)
        own = [] if axis is None else [shape[axis]]
        own = [-(-n // block) if at == axis else n for at, n in enumerate(shape)] if block else own
        scale = self.numbers.uniform(0.01, 0.03, own).astype(np.float32) if scaled else None
        zero = self.pick([None, np.zeros(own, dtype), self.levels(dtype, own)])

        def spread(setting):
            if block:
                return setting.astype(float).repeat(block, axis).take(range(shape[axis]), axis)
            return setting.astype(float).reshape([-1 if at == axis else 1 for at in range(len(shape))])

        exact = (levels.astype(float) - (0 if zero is None else spread(zero))) * (spread(scale) if scaled else 1)
        settings = [None if item is None else self.held(item) for item in (scale, zero)]
        real = dequantize(
            store(levels), *settings, dtype="float32" if scaled else "float64", axis=axis, block_size=block
        )
        return real, exact

    def fields(self, rows, columns):
        bits, block = self.pick([4, 4, 2, 8]), self.pick([16, 32, 32, 128, 6])
        blocks = -(-columns // block)

        def packed(width, nbytes):
            array = self.levels(np.dtype("uint8"), (rows, nbytes))
            digits = np.unpackbits(array, axis=1, bitorder="little").reshape(rows, -1, bits)
            return unpack_fields(self.held(array), bits, rows, width), (digits @ 2.0 ** np.arange(bits))[:, :width]

        levels, exact = packed(columns, -(-blocks * block * bits // 8))
        scale = self.numbers.uniform(-0.03, 0.03, (rows, blocks)).astype(self.pick([np.float32, np.float16]))
        fractions, middle = self.numbers.uniform(0, 3, (rows, blocks)).astype(np.float32), np.uint8(2 ** (bits - 1))
        zeros = [packed(blocks, -(-blocks * bits // 8)), (self.held(fractions), fractions)]
        zero, shift = self.pick([*zeros, (middle, np.full((rows, blocks), middle))])
        exact = (exact - shift.repeat(block, 1)[:, :columns]) * scale.repeat(block, 1)[:, :columns]
        return dequantize(levels, self.held(scale), zero, dtype="float32", block_size=block), exact

    def weight(self, *shape):
        kind = self.pick(["half", "whole", "blocks", *["fields", "fields"] * (len(shape) == 2)])
        if kind == "fields":
            return self.fields(*shape)
        if kind == "half":
            array = self.numbers.standard_normal(shape).astype(self.pick([np.float16, ml_dtypes.bfloat16]))
            return ops.cast(self.held(array), "float32"), array.astype(np.float64)
        dtype = self.pick(["int8", "uint8", "int4", "uint4", "int2"])
        if kind == "blocks":
            return self.quantised(dtype, shape, self.pick([0, 1]), self.held, block=self.pick([4, 16, 32]))
        return self.quantised(dtype, shape, self.pick([None, 0, 1]), self.held)

    def dense(self):
        rows, depth, columns = self.pick([1, 1, 3, 7, 20, 150]), self.pick([*SIZES, 576, 1100]), self.pick(SIZES)
        (weight, w), (x, exact), (g, by_y) = (
            self.weight(columns, depth),
            self.floats(rows, depth),
            self.floats(rows, columns),
        )
        y = self.pick([lambda: x @ ops.transpose(weight), lambda: ops.transpose(weight @ ops.transpose(x))])()
        yield ops.relu(y), np.maximum(exact @ w.T, 0), 1e-5 * np.abs(exact) @ np.abs(w.T)
        yield uf.grad(y, [x], [g])[0], by_y @ w, 1e-5 * np.abs(by_y) @ np.abs(w)

    def look_up(self):
        table, exact = self.weight(self.pick([70, 300]), self.pick(SIZES))
        ids = self.numbers.integers(-70, 70, (2, 5))
        yield ops.take(table, self.fed(ids), 0), exact[ids], 1e-6 * np.abs(exact[ids])

    def _geometry(self):
        groups = self.pick([1, 1, 1, 2, 24, 35])
        depth, width = (1, self.pick([1, 1, 2])) if groups > 2 else (self.pick([1, 3, 4, 7, 16, 64]), self.pick(SIZES))
        window = self.pick([(3, 3), (3, 3), (1, 1), (2, 3), (5,)])
        settings = {"groups": groups, "strides": self.pick([1, 1, 2]), "padding": self.pick([0, 1, 1])}
        image = (self.pick([1, 2]), groups * depth, *[self.pick([9, 10]) for _ in window])
        return image, (groups * width, depth, *window), settings | {"dilations": self.pick([1, 1, 1, 2])}

    def _perhaps_padded(self, x, exact, axes):
        """By an op of its own, as in TensorFlow's models."""
        if self.pick([0, 1]):
            return x, exact
        widths = [(self.pick([0, 1, 2]), self.pick([0, 1])) if axis in axes else (0, 0) for axis in range(exact.ndim)]
        return ops.pad(x, widths), np.pad(exact, widths)

    def conv(self):
        image, shape, settings = self._geometry()
        (x, exact), (weight, w) = self.floats(*image), self.weight(*shape)
        padded, exact = self._perhaps_padded(x, exact, range(2, len(image)))
        y, want = ops.conv(padded, weight, **settings), correlated(exact, w, **settings)
        yield y, want, 1e-5 * correlated(np.abs(exact), np.abs(w), **settings).max()
        g, by_y = self.floats(*want.shape)
        terms = want * by_y  # the layer is linear, so they add up to the gradient times the input
        yield ops.sum(uf.grad(y, [x], [g])[0] * x), terms.sum(), 1e-5 * np.abs(terms).sum()

    def _requantised(self, y, want, size):
        """`size` is the sum of the terms' magnitudes."""
        if y.dtype == "float64":
            return accumulator(y), want, 0
        y, want = self.pick([(y, want), (ops.relu(y), np.maximum(want, 0))])
        dtype = np.dtype(self.pick(["int8", "uint8"]))
        scale, zero = np.float32(np.abs(want).max() / 150 + 0.01), self.levels(dtype, ())
        levels = np.clip(want / scale + zero, *dtypes.integer_limits(dtype))
        return quantize(y, scale, zero, dtype=dtype)[0], levels, 0.5 + 1e-5 * (1 + size / scale)

    def integer_dense(self):
        batch, scaled = self.pick([(), (), (2,)]), self.pick([True, False])
        rows, depth, columns = self.pick([1, 7, 20, 150]), self.pick([*SIZES, 2200]), self.pick(SIZES)
        store, axis = self.pick([(self.fed, None), (self.held, len(batch))])
        x, exact = self.quantised(self.pick(["uint8", "int8"]), (*batch, rows, depth), axis, store, scaled=scaled)
        shape, dtype = (*self.pick([(), batch]), columns, depth), self.pick(["int8", "int8", "uint8", "int4"])
        weight, w = self.quantised(dtype, shape, self.pick([None, len(shape) - 2]), self.held, scaled=scaled)
        w = w.swapaxes(-1, -2)
        yield self._requantised(x @ ops.swapaxes(weight, -1, -2), exact @ w, np.abs(exact) @ np.abs(w))

    def integer_conv(self):
        image, shape, settings = self._geometry()
        if self.pick([0, 0, 0, 1]):  # Winograd's
            image, shape = (image[0], 64, 9, 6), (self.pick([64, 67]), 64, 3, 3)
            settings |= {"groups": 1, "strides": 1, "dilations": 1}
        if self.pick([0, 0, 0, 1]):  # depthwise
            settings["groups"] = self.pick([16, 35, 80])
            image, shape = (image[0], settings["groups"], *image[2:]), (settings["groups"], 1, *shape[2:])
        scaled, last = self.pick([True, False]), self.pick([True, False])
        x, exact = self.quantised(self.pick(["uint8", "int8"]), image, None, self.fed, scaled=scaled)
        weight, w = self.quantised(self.pick(["int8", "uint8"]), shape, self.pick([None, 0]), self.held, scaled=scaled)
        if last and len(image) == 4:  # as TensorFlow Lite stores them
            x, exact = self.quantised("int8", (image[0], *image[2:], image[1]), None, self.fed, scaled=scaled)
            weight, w = self.quantised("int8", (shape[0], *shape[2:], shape[1]), 0, self.held, scaled=scaled)
            x, exact = self._perhaps_padded(x, exact, (1, 2))
            x, weight = (ops.transpose(item, (0, 3, 1, 2)) for item in (x, weight))
            exact, w = (item.transpose(0, 3, 1, 2) for item in (exact, w))
        x, exact = self._perhaps_padded(x, exact, range(2, len(image)))
        bias, b = self.quantised("int16", shape[:1], 0, self.held, scaled=scaled)
        b = b.reshape(-1, *[1] * (len(image) - 2))
        size = correlated(np.abs(exact), np.abs(w), **settings) + np.abs(b)
        yield self._requantised(ops.conv(x, weight, bias, **settings), correlated(exact, w, **settings) + b, size)


KINDS = (Layers.dense, Layers.integer_conv, Layers.dense, Layers.integer_dense, Layers.conv, Layers.look_up)


def draw(seed):
    layers = Layers(seed)
    return layers, list(KINDS[seed % len(KINDS)](layers))


def compare(seed):
    layers, results = draw(seed)
    graph, outputs = layers.graph, [variable for variable, _, _ in results]
    shared_pool()
    with compiling(guard_pages.AVAILABLE, layers.pick(TARGETS), optimised=layers.pick(range(8)) == 0):
        got = graph.run(layers.feeds, outputs, "compiled")
        assert graph.explain(layers.feeds, outputs).fallbacks == ()
    for variable, want, allowed in results:
        assert got[variable.name].shape == want.shape
        excess = np.abs(got[variable.name] - want) - allowed
        assert (excess <= 0).all(), f"seed {seed}: {variable!r} is off by {excess.max()} more than allowed"


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        print(number, end=" ", flush=True)
        compare(number)
