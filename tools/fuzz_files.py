"""Damages model files at random, and reports each that gets anything but a result or an UnfreezeError.

    python tools/fuzz_files.py --seconds 600 [--only onnx] [--engine compiled] [--keep folder]

Mutants run in a child process, under a cap on memory and on the CPU time of each. It needs the `test` extra and `fork`.
"""

import argparse
import collections
import faulthandler
import multiprocessing
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.formats.fuzz_mutants import mutant, verdict, write_files
from tests.formats.fuzz_seeds import SEEDS, one_op

ONE_OP = [f"op-{kind}" for kind in ("onnx", "graphdef", "fb", "ufz")]
MEMORY, MUCH_MEMORY, SECONDS_EACH, MUTANTS_PER_SEED = 3 * 2**30, 2**30, 5, 20


class HangError(BaseException):
    pass


def hang(*_):
    raise HangError


def origin(error):
    """The line of the library that an error comes from, and whether that line raised it on purpose."""
    while (inner := error.__cause__ or error.__context__) is not None and not isinstance(error, HangError):
        error = inner
    frames = traceback.extract_tb(error.__traceback__)
    last = next((frame for frame in reversed(frames) if "/unfreeze/" in frame.filename), frames[-1])
    place = f"{last.filename.rpartition('/unfreeze/')[2]}:{last.lineno}"
    return f"{type(error).__name__} at {place}", (last.line or "").startswith("raise")


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def try_batch(kind, seed, numbers, folder, engine, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGPROF, hang)
    faulthandler.enable()
    for number in numbers:
        write_files(folder, mutant(seed, Random(f"{kind} {number}")))
        # Python gets no turn inside a long kernel, so there the process is ended.
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS_EACH + 3, resource.RLIM_INFINITY))
        before = peak_bytes()
        signal.setitimer(signal.ITIMER_PROF, SECONDS_EACH)
        try:
            outcome, error = verdict(seed, folder, engine)
            signal.setitimer(signal.ITIMER_PROF, 0)
            place, is_planned = origin(error) if error else ("", True)
            if peak_bytes() - before > MUCH_MEMORY:
                outcome, place = "FAULT", f"{(peak_bytes() - before) >> 20} MB, then {outcome} {place}"
            elif is_planned:
                place = ""
        except (Exception, HangError) as fault:
            signal.setitimer(signal.ITIMER_PROF, 0)
            outcome, error, (place, _) = "FAULT", fault, origin(fault)
        pipe.send((outcome, place, str(error)[:400]))
        if outcome == "FAULT":
            break


def results(kind, seed, numbers, folder, engine):
    """The outcome of each mutant. After a fault the rest get a new process."""
    context = multiprocessing.get_context("fork")
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=try_batch, args=(kind, seed, numbers, folder, engine, theirs))
        child.start()
        theirs.close()
        while numbers:
            number, *numbers = numbers
            try:
                outcome, place, message = ours.recv()
            except EOFError:
                child.join()
                outcome, place, message = "FAULT", f"{kind} {number} ended the process with {child.exitcode}", ""
            yield number, outcome, place, message
            if outcome == "FAULT":
                break
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="shared equally by the kinds of file")
    parser.add_argument("--only", nargs="+", choices=[*SEEDS, *ONE_OP], default=[*SEEDS, *ONE_OP])
    parser.add_argument("--start", type=int, default=0, help="the number of the first mutant, which seeds it")
    parser.add_argument("--engine", choices=["reference", "compiled"], default="reference")
    parser.add_argument("--keep", type=Path, help="a folder for the first mutant of each fault")
    parser.add_argument("--vague", action="store_true", help="also list errors that pass on another library's words")
    options = parser.parse_args()
    counts, seen = collections.defaultdict(collections.Counter), collections.Counter()
    for kind in options.only:
        start, end, seed = options.start, None, None
        while end is None or time.monotonic() < end:
            with tempfile.TemporaryDirectory() as name:
                (source := Path(name, "seed")).mkdir()
                seed = one_op(kind[3:], source, Random(start)) if kind in ONE_OP else seed or SEEDS[kind](source)
                numbers = list(range(start, start := start + MUTANTS_PER_SEED))
                if seed is None:
                    continue
                write_files(folder := Path(name, "mutant"), seed.files)
                verdict(seed, folder)  # so that each child finds the modules imported
                end = end or time.monotonic() + options.seconds / len(options.only)
                for number, outcome, place, message in results(kind, seed, numbers, folder, options.engine):
                    counts[kind][outcome] += 1
                    seen[outcome, place] += 1
                    if place and seen[outcome, place] == 1 and (outcome == "FAULT" or options.vague):
                        print(f"{outcome}: {kind} {number}: {place}: {message.replace(str(folder), '')!r}", flush=True)
                        if options.keep and outcome == "FAULT":
                            shutil.rmtree(kept := options.keep / f"{kind}-{number}", ignore_errors=True)
                            write_files(kept, mutant(seed, Random(f"{kind} {number}")))
    counts["all"] = sum(counts.values(), collections.Counter())
    print("| files | mutants | refused | raised when run | ran | faults |\n|---|---|---|---|---|---|")
    for kind, count in counts.items():
        cells = kind, count.total(), count["refused"], count["failed"], count["ran"], count["FAULT"]
        print("|", " | ".join(map(str, cells)), "|")
    return bool(counts["all"]["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
