"""Times unfreeze and SameDiff in turns, in CPU seconds on one thread. Run `make samediff` first.

python benchmarks/samediff.py [--calls 3] [--jar nd4j-native-1.0.0-M2.1-linux-x86_64-onednn-avx2.jar]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(UNFREEZE_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
sys.path.append(str(Path(__file__).parents[1]))

import inference
import models
import numpy as np
import training

import unfreeze as uf
from tests.support.nd4j_driver import Driver


def resnet_inference(nd4j, path):
    graph, feeds = uf.load(models.resnet18_file()), inference.images(1)
    name = graph.outputs[0].name
    graph.save(path)
    np.testing.assert_allclose(nd4j.run(path, feeds, [name])[name], graph.run(feeds)[name], atol=1e-3)
    return lambda: graph.run(feeds, engine="compiled"), {"command": "output", "names": [name]}


def _step(nd4j, path, graph, logits, feeds, labels):
    """The labels are one-hot, which spares SameDiff the ops that pick a class."""
    feeds = feeds | {"labels": np.eye(logits.shape[1], dtype=np.float32)[labels]}
    picked = uf.ops.log_softmax(logits) * graph.placeholder("labels", "float32", logits.shape)
    trainer = uf.Trainer(-uf.ops.sum(picked) / len(labels), uf.optim.SGD(1e-4), engine="compiled")
    graph.save(path)
    nd4j.ask("load", path=path, feeds=feeds)
    return lambda: trainer.step(feeds), {"command": "fit"}


def resnet_step(nd4j, path):
    graph = uf.load(models.resnet18_file())
    graph.unfreeze()
    return _step(nd4j, path, graph, graph.outputs[0], inference.images(2), np.arange(2))


def mlp_step(nd4j, path):
    graph, (weights, x, labels) = uf.Graph(), training._mlp_data()
    w, b, v, c = (graph.parameter(name, array) for name, array in zip("wbvc", weights, strict=True))
    logits = uf.ops.relu(graph.placeholder("x", "float32", x.shape) @ w + b) @ v + c
    return _step(nd4j, path, graph, logits, {"x": x}, labels)


def five_ops(nd4j, path):
    """SameDiff's result is wrong, as its gradient of `mod` is zero."""
    nd4j.ask("fiveOps", feeds=dict(zip("ab", training._vectors(), strict=True)))
    return training.unfreeze_vectors(1), {"command": "gradients", "names": ["a", "b"]}


WORKLOADS = {
    "64-128-10 MLP, SGD step, batch 32": (mlp_step, 100),
    "ResNet-18 inference, batch 1": (resnet_inference, 1),
    "ResNet-18 SGD step, batch 2": (resnet_step, 1),
    "gradient over a million 3-vectors": (five_ops, 1),
}
"""Each with how many times more often it is called."""


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=3, help="timed calls, which follow a third as many to warm up")
    parser.add_argument("--jar", action="append", default=[], help="another native build of ND4J, such as AVX2")
    parser.add_argument("-k", default="", help="only the workloads with this in their name")
    options = parser.parse_args()
    nd4j = Driver(options=(), patience=600, jars=options.jar)
    print("| workload | unfreeze, ms | SameDiff, ms | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (prepare, factor) in WORKLOADS.items():
            if options.k not in name:
                continue
            call, work = prepare(nd4j, Path(folder) / "model.fb")
            timed = options.calls * factor
            count = timed + max(timed // 3, 1)
            ours = statistics.median([cpu_seconds(call) for _ in range(count)][-timed:])
            theirs = statistics.median(nd4j.ask("time", work=work, calls=count)[-timed:])
            print(f"| {name} | {1e3 * ours:.3g} | {1e3 * theirs:.4g} | {theirs / ours:.1f} |", flush=True)
    nd4j.close()


if __name__ == "__main__":
    main()
