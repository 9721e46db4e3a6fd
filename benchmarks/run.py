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
from measuring import SETTLE_SECONDS, peak_megabytes
from workloads import WORKLOADS

ROUND_SECONDS = 1.0


def serve(workload, contender, threads, pipe):
    if hasattr(os, "sched_setaffinity"):  # JAX has no setting for its threads
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    work = WORKLOADS[workload].contenders[contender](threads)
    pipe.send(np.array([work() for _ in range(WORKLOADS[workload].checked_calls)]))
    clock = time.process_time if threads == 1 else time.perf_counter  # which other programs disturb far less
    while pipe.recv():
        work()
        times, end = [], time.perf_counter() + ROUND_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            start = clock()
            work()
            times.append(clock() - start)
        pipe.send((statistics.median(times), peak_megabytes()))


def prepare(name, threads):
    """Fetches the model and fills the kernel cache, so that our memory is that of any start but the first."""
    WORKLOADS[name].prepare()
    WORKLOADS[name].contenders["unfreeze"](threads)()


def require_agreement(name, results):
    ours = results["unfreeze"]
    for contender, theirs in results.items():
        error = np.abs(ours - theirs).max() / np.abs(theirs).max() if ours.shape == theirs.shape else np.inf
        if not error <= WORKLOADS[name].tolerance:
            raise SystemExit(f"{name}: unfreeze and {contender} differ by {error:.1e} of the largest value")


def spin():
    while True:
        pass


def started(process, cleanup):
    process.start()
    cleanup.callback(process.join)
    cleanup.callback(process.terminate)


def measure(name, threads, rounds, busy):
    """For each contender and round: the seconds for one call, and the peak memory so far."""
    context = multiprocessing.get_context("spawn")
    fetch = context.Process(target=prepare, args=(name, threads))
    fetch.start()
    fetch.join()
    with ExitStack() as cleanup:
        pipes, results = {}, {}
        for contender in WORKLOADS[name].contenders:
            pipes[contender], theirs = context.Pipe()
            started(context.Process(target=serve, args=(name, contender, threads, theirs)), cleanup)
            theirs.close()
            results[contender] = pipes[contender].recv()
        require_agreement(name, results)
        for _ in range(busy):
            started(context.Process(target=spin), cleanup)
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
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--busy", type=int, default=0, help="processes that compete for the cores meanwhile")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if options.only.lower() in name.lower()]
    if not names:
        parser.error(f"no workload matches; they are: {'; '.join(WORKLOADS)}")
    for variable in ("UNFREEZE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(options.threads)
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")

    print("| workload | peer | our time | its time | our speed (range over rounds) | peak MB, ours and its |")
    print("|---|---|---|---|---|---|")
    for name in names:
        rounds = {
            contender: np.array(figures)
            for contender, figures in measure(name, options.threads, options.rounds, options.busy).items()
        }
        ours = rounds.pop("unfreeze")
        for peer, theirs in rounds.items():
            ratios = theirs[:, 0] / ours[:, 0]
            times = " | ".join(f"{float(f'{1e3 * np.median(side[:, 0]):.3g}'):g} ms" for side in (ours, theirs))
            speed = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"| {name} | {peer} | {times} | {speed} | {ours[-1, 1]:.0f}, {theirs[-1, 1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
