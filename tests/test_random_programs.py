"""Random compositions, which is where fusion goes wrong: the compiled engine against the reference one."""

import os

import numpy as np
import pytest

import unfreeze as uf
from unfreeze import ops

PROGRAMS = int(os.environ.get("UNFREEZE_TEST_PROGRAMS", "40"))


def moves(random, x, other):
    rank = len(x.shape)
    axis = int(random.integers(rank))
    order = random.permutation(rank).tolist()
    step = int(random.choice([1, 2, -1, -3]))
    return [
        lambda: x + other,
        lambda: ops.tanh(x * other),
        lambda: ops.where(x > 0.123, x, other),
        lambda: x * 0.5 - 1,
        lambda: x - ops.mean(x, axis, keepdims=True),
        lambda: ops.sum(x, axis, keepdims=rank == 1 or bool(random.integers(2))),
        lambda: ops.max(x, -1, keepdims=True) * other,
        lambda: ops.softmax(x, axis),
        lambda: ops.layer_norm(x, epsilon=0.1),
        lambda: ops.transpose(x, order),
        lambda: ops.reshape(x, (ops.size(x, axis), -1)),
        lambda: ops.reshape(ops.transpose(x, order), ops.shape(x)),
        lambda: ops.expand_dims(x, axis) if rank < 4 else x[0],
        lambda: ops.slice(x, [1 if step > 0 else -1], [99 * step], [axis], [step]),
        lambda: ops.concatenate([ops.slice(x, [1], [99], [axis]), ops.slice(x, [0], [1], [axis])], axis),
        lambda: ops.concatenate([x, other], axis),
        lambda: ops.take(x, [0, -1, 0], axis),
        lambda: ops.tanh(x @ ops.moveaxis(other, -1, -2)),
        lambda: ops.tanh(ops.moveaxis(x, -1, -2) @ other),
        lambda: ops.avg_pool(x, 2, strides=1, padding=1),
    ]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_values_and_gradients(seed):
    random, graph = np.random.default_rng(seed), uf.Graph()
    lengths = random.choice([1, 2, 3, 8, 16, 19], 3).tolist()
    declared = [length if random.integers(2) else name for length, name in zip(lengths, "abc", strict=True)]
    pool = [graph.placeholder(name, "float64", declared[-rank:]) for name, rank in (("x", 3), ("y", 3), ("z", 1))]

    def draw(sizes):
        return {item.name: random.standard_normal(sizes[-len(item.shape) :]) for item in graph.inputs}

    feeds = draw(lengths)
    while len(pool) < 13:
        x, other = pool[-1 - int(random.integers(2))], pool[int(random.integers(len(pool)))]
        try:
            result = random.choice(moves(random, x, other))()
            if result.shape and graph.run(feeds, result, "reference")[result.name].size < 50_000:
                pool.append(result)
        except uf.OpError:
            continue
    outputs = [pool[-1], pool[-2], pool[6]]
    outputs += uf.grad([ops.tanh(output) for output in outputs], graph.inputs)
    changed = [size if isinstance(size, int) else int(random.choice([0, 1, 5, 9])) for size in declared]
    for arrays in (feeds, draw(changed)):
        try:
            want = graph.run(arrays, outputs, "reference")
        except uf.OpError:
            with pytest.raises(uf.OpError):
                graph.run(arrays, outputs, "compiled")
            continue
        for name, got in graph.run(arrays, outputs, "compiled").items():
            np.testing.assert_allclose(got, want[name], rtol=1e-8, atol=1e-9, strict=True)
