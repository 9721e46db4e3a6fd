"""Measures the time and the peak memory, beyond the imports, of loading a GraphDef of 100 MB. It needs Linux."""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import unfreeze as uf
from unfreeze.formats.tensorflow import reader, schemas  # noqa: F401  # the imports are not part of the measure

LIMIT = 2.5
FLOAT = schemas.DATA_TYPES.index("FLOAT")


def write(path, megabytes, layers):
    width = int((megabytes * 1e6 / 4 / layers) ** 0.5)
    graph, random = schemas.Graph(), np.random.default_rng(0)
    graph.versions.producer = 1000
    x = graph.node.add(name="x", op="Placeholder")
    x.attr["dtype"].type = FLOAT
    for size in (-1, width):
        x.attr["shape"].shape.dim.add(size=size)
    for layer in range(layers):
        weight = graph.node.add(name=f"weight{layer}", op="Const").attr["value"].tensor
        weight.dtype, weight.tensor_content = FLOAT, random.standard_normal((width, width), np.float32).tobytes()
        for _ in range(2):
            weight.tensor_shape.dim.add(size=width)
        graph.node.add(name=f"product{layer}", op="MatMul", input=[x.name, f"weight{layer}"])
        x = graph.node.add(name=f"layer{layer}", op="Relu", input=[f"product{layer}"])
    path.write_bytes(graph.SerializeToString())


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    before, start = memory("VmRSS"), time.perf_counter()
    graph = uf.load(path)
    seconds = time.perf_counter() - start
    assert graph.outputs
    return seconds, memory("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    megabytes, worst = parser.parse_args().megabytes, 0
    print("| weights | file | time | peak memory | times the file |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.pb"
        for layers in (1, 25, 1000):
            write(path, megabytes, layers)
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                seconds, peak = fresh.apply(measure, [path])
            size = path.stat().st_size
            worst = max(worst, peak / size)
            print(f"| {layers} | {size / 1e6:.0f} MB | {seconds:.2f} s | {peak / 1e6:.0f} MB | {peak / size:.2f} |")
    if worst >= LIMIT:
        sys.exit(f"expected under {LIMIT} times the size of the file, got {worst:.2f}")


if __name__ == "__main__":
    main()
