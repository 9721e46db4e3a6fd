"""Times chains of 2,000 and 20,000 ops. Ten times the nodes should cost about ten times as much.

Run `python benchmarks/scaling.py`, or give two other lengths.
"""

import argparse
import os
import pickle
import tempfile
import time

import numpy as np

import unfreeze as uf


def chain(length):
    graph = uf.Graph()
    y = x = graph.placeholder("x", "float32", ("batch", 8))
    w = graph.parameter("w", np.full(8, 0.9, np.float32))
    for _ in range(length // 4):
        y = uf.ops.tanh(y * w + 0.1) - x
    return graph, x, y


def measure(length):
    """Yields each phase with its seconds."""

    def timed(function):
        start = time.perf_counter()
        return function(), time.perf_counter() - start

    feeds = {"x": np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)}
    (graph, x, y), seconds = timed(lambda: chain(length))
    yield "build", seconds
    copy, seconds = timed(lambda: pickle.loads(pickle.dumps(graph)))
    yield "pickle and load", seconds
    yield "rewrite", timed(lambda: copy.rewrite(lambda a: uf.ops.tanh(a), lambda a: uf.ops.erf(a)))[1]
    yield "differentiate", timed(lambda: uf.grad(y, x))[1]
    results = []
    for engine in ("reference", "compiled"):
        for phase in ("first run", "next run"):
            values, seconds = timed(lambda engine=engine: graph.run(feeds, y, engine))
            results.append(values[y.name])
            yield f"{engine}, {phase}", seconds
    np.testing.assert_allclose(results[-1], results[0], rtol=1e-3, atol=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[2_000, 20_000])
    short, long = parser.parse_args().lengths
    with tempfile.TemporaryDirectory() as cache:
        os.environ["UNFREEZE_CACHE_DIR"] = cache
        list(measure(8))  # loads LLVM, and starts the threads
        print(f"{'seconds':24}{short:>10,}{long:>10,}{'ratio':>8}")
        for (phase, first), (_, second) in zip(list(measure(short)), measure(long), strict=True):
            print(f"{phase:24}{first:10.4f}{second:10.4f}{second / first:8.1f}", flush=True)


if __name__ == "__main__":
    main()
