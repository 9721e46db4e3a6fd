"""Runs the comparisons of tests/differential on many random graphs, one for each seed.

    python tools/random_graphs.py --count 20000 --first-seed 0 --jobs 2
    python tools/random_graphs.py --show 1234 --only compiled    # one graph, cut down to where it fails

The graphs run in worker processes, so a crash or a hang is a finding like any other. The exit status is 1 if there
were findings. It needs the `test` extra.
"""

import argparse
import collections
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARES = {"types": 1, "compiled": 1, "finite_differences": 3, "ufz": 4, "onnx_file": 8, "fb": 8, "onnx_runtime": 4}
"""Each comparison is made on one graph in this many."""
GRAPHS_PER_WORKER = 500
PATIENCE = 600
"""Seconds of silence after which a worker counts as hung."""


def is_due(name, seed):
    return zlib.crc32(f"{name} {seed}".encode()) % SHARES[name] == 0


def work(seeds, only, channel):
    """Says what it is about to do before each step, so that the parent knows where a crash happened."""
    from tests.engine.differential import comparisons, graphs

    warnings.simplefilter("error", RuntimeWarning)

    def report(**message):
        print(json.dumps(message), file=channel, flush=True)

    def step(seed, name, action):
        report(seed=seed, step=name)
        start, result = time.process_time(), None
        try:
            result = action()
        except Exception as error:
            report(finding="".join(traceback.format_exception_only(error)).strip())
        report(seconds=time.process_time() - start)
        return result

    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            if case := step(seed, "generate", lambda seed=seed: graphs.from_seed(seed)):
                report(
                    outcomes=["graphs", *["graphs with gradients"] * case.has_gradients, *["nodes"] * len(case.nodes)]
                )
                for name in only or [name for name in SHARES if is_due(name, seed)]:
                    report(outcomes=step(seed, name, lambda n=name, c=case: comparisons.compare(n, c, Path(folder))))


class Tally:
    def __init__(self, log):
        self.counts, self.seconds, self.findings, self._log = collections.Counter(), collections.Counter(), 0, log

    def found(self, seed, step, text):
        self.findings += 1
        print(self.note(seed, step, text), end="", flush=True)

    def note(self, seed, step, text):
        only = "" if step == "generate" else f" --only {step}"
        entry = f"seed {seed}, {step}: {text}\n  python tools/random_graphs.py --show {seed}{only}\n"
        with self._log.open("a") as file:
            file.write(entry)
        return entry

    def supervise(self, seeds, only):
        """Runs a worker over the seeds, and another over the rest whenever one dies."""
        while seeds:
            command = [sys.executable, __file__, "--worker", f"--first-seed={seeds[0]}", f"--count={len(seeds)}"]
            command += [f"--only={name}" for name in only]
            with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as worker:
                seed, step = self._listen(worker)
            if worker.returncode == 0:
                return
            if seed is None:
                sys.exit("a worker could not start")
            self.found(seed, step, f"the process hung or died, with status {worker.returncode}")
            seeds = range(seed + 1, seeds.stop)

    def _listen(self, worker):
        seed, step, unread = None, None, b""
        while True:
            if not select.select([worker.stdout], [], [], PATIENCE)[0]:
                worker.kill()
            if not (chunk := worker.stdout.read(2**16)):
                return seed, step
            *lines, unread = (unread + chunk).split(b"\n")
            for message in map(json.loads, lines):
                seed, step = message.get("seed", seed), message.get("step", step)
                self.counts.update((step, text.split("\n")[0]) for text in message.get("outcomes") or ())
                self.seconds[step] += message.get("seconds", 0)
                for outcome in set(message.get("outcomes") or ()):
                    if "\n" in outcome:
                        self.note(seed, step, outcome)
                if "finding" in message:
                    self.found(seed, step, message["finding"])

    def table(self):
        rows = [f"| {step} | {outcome} | {count:,} |" for (step, outcome), count in sorted(self.counts.items())]
        costs = ", ".join(f"{step} {seconds:.0f}" for step, seconds in self.seconds.items() if step)
        return "\n".join(["| step | outcome | count |", "|---|---|---|", *rows, f"CPU seconds: {costs}"])


def show(seed, only):
    from tests.engine.differential import comparisons, graphs

    case = graphs.from_seed(seed)
    print(case, flush=True)
    with tempfile.TemporaryDirectory() as name:
        for step in only or SHARES:
            try:
                print(step, comparisons.compare(step, case, Path(name)), flush=True)
            except Exception:
                smaller = comparisons.narrowed(step, case, Path(name))
                print(f"\n{step} fails on this part:\n{smaller}", flush=True)
                comparisons.compare(step, smaller, Path(name))
                raise


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000, help="how many graphs")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many workers run at once")
    parser.add_argument("--only", action="append", default=[], choices=SHARES, help="this comparison, on every graph")
    parser.add_argument("--log", type=Path, default=Path(tempfile.gettempdir()) / "random_graphs.log")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one graph and run it in this process")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A cache of its own, which would otherwise push the user's kernels out.
    os.environ.setdefault("UNFREEZE_CACHE_DIR", str(Path(tempfile.gettempdir()) / "random_graphs_code"))
    seeds = range(options.first_seed, options.first_seed + options.count)
    if options.show is not None:
        return show(options.show, options.only)
    if options.worker:
        channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # what libraries print must not pass for a message
        return work(seeds, options.only, channel)
    tally, size = Tally(options.log), max(1, min(GRAPHS_PER_WORKER, -(-len(seeds) // options.jobs)))
    with ThreadPoolExecutor(options.jobs) as threads:
        shares = [seeds[at : at + size] for at in range(0, len(seeds), size)]
        list(threads.map(lambda share: tally.supervise(share, options.only), shares))
    print(tally.table())
    print(f"{tally.findings} findings" + (f", listed in {options.log}" if tally.findings else ""))
    return int(tally.findings > 0)


if __name__ == "__main__":
    sys.exit(main())
