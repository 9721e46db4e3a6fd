"""Compiles on several cores. That takes processes, since llvmlite lets only one thread into LLVM at a time.

It also leaves this process free to notice Ctrl-C, and spares it the memory of LLVM's optimiser.
"""

from __future__ import annotations

import contextlib
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from unfreeze.engine.cpu.runtime import machine_code
from unfreeze.engine.cpu.runtime.machine_code import Job

_TEXT_WORTH_A_HELPER = 150_000
"""Characters. LLVM takes about as long over them as a helper takes to start."""
_MOST_HELPERS = 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {machine_code.__name__} import serve; serve()"


def helpers_for(jobs: Sequence[Job], threads: int) -> int:
    """How many are worth starting. In a frozen or embedding application, `sys.executable` is not Python."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0
    count = min(threads, len(jobs), _MOST_HELPERS, sum(len(job.text) for job in jobs) // _TEXT_WORTH_A_HELPER)
    return count if count > 1 else 0


def _stop(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    with contextlib.suppress(OSError), helper:  # closes its pipes, which may be broken, and waits for it
        pass
    helper.wait()


def compiled_by_helpers(jobs: Sequence[Job], count: int) -> Iterator[tuple[Job, bytes]]:
    """Gives each result as it comes. If a helper fails, it gives no more, and the rest is left to the caller."""
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def ask(job: Job) -> tuple[Job, bytes]:
        helper = idle.get()
        assert helper.stdin is not None
        assert helper.stdout is not None
        try:
            pickle.dump(job, helper.stdin)
            helper.stdin.flush()
            return job, pickle.load(helper.stdout)
        finally:
            idle.put(helper)

    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(count):
            command, pipe = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], subprocess.PIPE
            helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            stack.callback(_stop, helper)
            idle.put(helper)
        longest_first = sorted(jobs, key=lambda job: -len(job.text))
        for done in as_completed([threads.submit(ask, job) for job in longest_first]):
            yield done.result()
