"""Times unfreeze beside its peers and prints a Markdown table.

Each contender lives in its own process with the same number of threads. Their results must agree before any is timed.
Rounds then take turns, so that a slow spell of the machine hits all alike.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from contextlib import ExitStack

import numpy as np
from workloads import WORKLOADS

ROUND_SECONDS = 1.0
SETTLE_SECONDS = 0.3  # lets the last contender's spinning threads go to sleep


def serve(workload, contender, threads, pipe):
    work = WORKLOADS[workload].contenders[contender](threads)
    pipe.send(np.array([work() for _ in range(WORKLOADS[workload].checked_calls)]))
    while pipe.recv():
        work()
        times, end = [], time.perf_counter() + ROUND_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def require_agreement(name, results):
    ours = results["unfreeze"]
    for contender, theirs in results.items():
        error = np.abs(ours - theirs).max() / np.abs(theirs).max() if ours.shape == theirs.shape else np.inf
        if not error <= WORKLOADS[name].tolerance:
            raise SystemExit(f"{name}: unfreeze and {contender} differ by {error:.1e} of the largest value")


def measure(name, threads, rounds):
    """Seconds per call for each contender, one figure for each round."""
    context = multiprocessing.get_context("spawn")
    fetch = context.Process(target=WORKLOADS[name].prepare)
    fetch.start()
    fetch.join()
    with ExitStack() as cleanup:
        pipes, results = {}, {}
        for contender in WORKLOADS[name].contenders:
            pipes[contender], theirs = context.Pipe()
            process = context.Process(target=serve, args=(name, contender, threads, theirs))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.terminate)
            theirs.close()
            results[contender] = pipes[contender].recv()
        require_agreement(name, results)
        times = {contender: [] for contender in pipes}
        for _ in range(rounds):
            for contender, pipe in pipes.items():
                time.sleep(SETTLE_SECONDS)
                pipe.send(True)
                times[contender].append(pipe.recv())
        return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="run the workloads whose name contains this")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    names = [name for name in WORKLOADS if options.only.lower() in name.lower()]
    if not names:
        parser.error(f"no workload matches; they are: {'; '.join(WORKLOADS)}")
    for variable in ("UNFREEZE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(options.threads)
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")

    print("| workload | unfreeze | peer | peer's time | our speed (range over rounds) |\n|---|---|---|---|---|")
    for name in names:
        times = measure(name, options.threads, options.rounds)
        ours = times.pop("unfreeze")
        for peer, theirs in times.items():
            ratios = [their_time / our_time for our_time, their_time in zip(ours, theirs, strict=True)]
            milliseconds = [f"{1e3 * statistics.median(side):.1f} ms" for side in (ours, theirs)]
            speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {name} | {milliseconds[0]} | {peer} | {milliseconds[1]} | {speed} |", flush=True)


if __name__ == "__main__":
    main()
