"""MobileNetV2's training step, here and in Keras on TensorFlow. Both start from one file, and take turns."""

import argparse
import statistics
import tempfile
import time

import keras
import numpy as np

import unfreeze as uf


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    random, shape = np.random.default_rng(0), (options.size, options.size, 3)
    x, y = random.normal(size=(options.batch, *shape)).astype("float32"), random.integers(0, 10, options.batch)
    model = keras.applications.MobileNetV2(shape, weights=None, classes=10)
    model.compile("adam", "sparse_categorical_crossentropy")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        graph = uf.load(f"{folder}/model.keras")
    trainer = uf.Trainer.from_config(graph, engine="compiled")
    feeds = dict(zip((item.name for item in graph.inputs), (x, y), strict=True))
    steps = {"unfreeze": lambda: trainer.step(feeds), "Keras": lambda: model.train_on_batch(x, y)}

    for name, step in steps.items():
        start = time.perf_counter()
        print(f"{name}: first loss {step():.5f}, after {time.perf_counter() - start:.1f} s", flush=True)
    rounds = [[seconds(step) for step in steps.values()] for _ in range(options.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"A step takes {ours * 1000:.0f} ms here and {theirs * 1000:.0f} ms in Keras: {theirs / ours:.2f}x its speed")


if __name__ == "__main__":
    main()
