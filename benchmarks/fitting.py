"""Checks that `fit` adds under 5% to the bare step on MiniLM, and streams ten times the data in the same memory.

python benchmarks/fitting.py [--steps 20] [--rounds 5] [--batch 8] [--length 16]
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr

import models
import numpy as np
from measuring import peak_megabytes

import unfreeze as uf

MOST_OVERHEAD, MOST_GROWTH = 0.05, 0.02
UNUSED_BYTES = 2**18
"""A column of each streamed example. Tokens alone are so small that keeping them all would go unnoticed."""


def classifier():
    graph = uf.load(models.minilm_file())
    graph.unfreeze()
    head = graph.parameter("head", np.random.default_rng(0).normal(0, 0.02, (384, 2)).astype("f4"))
    logits = uf.ops.mean(graph["last_hidden_state"], axis=1) @ head
    loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", (None,)))
    return uf.Trainer(loss, uf.optim.AdamW(1e-5))


def table(examples, length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 20000, (examples, length))
    ones = np.ones_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones, "labels": ids[:, 0] % 2}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step_times(options):
    """Of a bare step on a ready batch, and of one in `fit` with shuffling, a progress bar and logs, in turns."""
    trainer, data = classifier(), table(options.steps * options.batch, options.length)
    batches = [{name: array[first :: options.steps] for name, array in data.items()} for first in range(options.steps)]
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
        logs = [uf.callbacks.CSVLog(f"{folder}/log.csv"), uf.callbacks.TensorBoard(folder)]
        trainer.fit(batches[:2], callbacks=logs, progress=True)
        rounds = [
            (
                seconds(lambda: [trainer.step(batch) for batch in batches]),
                seconds(lambda: trainer.fit(data, batch_size=options.batch, callbacks=logs, progress=True)),
            )
            for _ in range(options.rounds)
        ]
    return [statistics.median(times) / options.steps for times in zip(*rounds, strict=True)]


def peak_of_fitting(options, steps):
    unused = (options.batch, UNUSED_BYTES)
    stream = (table(options.batch, options.length, seed) | {"raw": np.ones(unused, "u1")} for seed in range(steps))
    classifier().fit(stream, progress=False)
    return peak_megabytes()


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 20, "rounds": 5, "batch": 8, "length": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    bare, fitted = in_a_new_process(step_times, options)  # also fills the compiler's cache for both runs below
    print(f"step: {1000 * bare:.1f} ms bare, {1000 * fitted:.1f} ms in fit ({fitted / bare - 1:+.1%})", flush=True)
    few, many = (in_a_new_process(peak_of_fitting, options, steps) for steps in (options.steps, 10 * options.steps))
    print(f"peak memory: {few:.0f} MiB, and {many:.0f} MiB for ten times the data ({many / few - 1:+.1%})")
    if fitted / bare - 1 >= MOST_OVERHEAD or many / few - 1 >= MOST_GROWTH:
        raise SystemExit(f"expected under {MOST_OVERHEAD:.0%} more time and under {MOST_GROWTH:.0%} more memory")


if __name__ == "__main__":
    main()
