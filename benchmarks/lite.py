"""Times TensorFlow Lite files here and in LiteRT with XNNPACK, in turns, on the same number of threads.

python benchmarks/lite.py FILE_OR_FOLDER... [--threads 2] [--seconds 0.1] [--rounds 3]

Files of a single op are left out. A ratio above 1 means that we are faster.
"""

import argparse
import os
import statistics
from pathlib import Path

import numpy as np
from measuring import median_seconds


def noise(tensor, random):
    if np.issubdtype(tensor["dtype"], np.floating):
        return random.random(tensor["shape"]).astype(tensor["dtype"])
    return random.integers(0, 100, tensor["shape"]).astype(tensor["dtype"])


def contenders(path, threads):
    """Each takes arrays, carries its state on, and gives arrays."""
    from ai_edge_litert.interpreter import Interpreter

    import unfreeze as uf

    machine, graph = Interpreter(str(path), num_threads=threads), uf.load(path)
    machine.allocate_tensors()
    inputs, outputs = (
        [t["index"] for t in side] for side in (machine.get_input_details(), machine.get_output_details())
    )
    arrays = [noise(tensor, np.random.default_rng(0)) for tensor in machine.get_input_details()]
    feeds, states = {item.name: array for item, array in zip(graph.inputs, arrays, strict=True)}, graph.states
    feeds |= {name: graph[name].value for name in states}
    wanted = [*(item.name for item in graph.outputs), *states.values()]

    def ours():
        results = graph.run(feeds, wanted, engine="compiled")
        for name, following in states.items():
            feeds[name] = results[following]
        return results

    def theirs():
        for index, array in zip(inputs, arrays, strict=True):
            machine.set_tensor(index, array)
        machine.invoke()
        return [machine.get_tensor(index) for index in outputs]

    return ours, theirs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    for name, default in {"threads": 2, "seconds": 0.1, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    os.environ["UNFREEZE_THREADS"] = str(options.threads)
    from unfreeze import formats

    files = [file for path in options.paths for file in (sorted(path.rglob("*.tflite")) if path.is_dir() else [path])]
    ratios = []
    print(f"{'model':60} {'ours, ms':>9} {'LiteRT':>9} {'ratio':>6}")
    for path in (file for file in files if formats.outline(file).ops.total() > 1):
        calls = contenders(path, options.threads)
        rounds = [[median_seconds(call, options.seconds) for call in calls] for _ in range(options.rounds)]
        ours, theirs = np.min(rounds, axis=0)
        ratios.append(theirs / ours)
        print(f"{str(path)[-60:]:60} {1e3 * ours:9.3f} {1e3 * theirs:9.3f} {ratios[-1]:6.2f}", flush=True)
    print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
