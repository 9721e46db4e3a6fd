"""How the benchmarks read time and memory."""

import re
import resource
import statistics
import sys
import time
from pathlib import Path

SETTLE_SECONDS = 0.3  # lets the last contender's spinning threads go to sleep


def peak_megabytes():
    """Of this process. On Linux, `getrusage` gives the parent's peak if that is higher."""
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def seconds_in_turns(calls, rounds):
    """The median for each call."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def median_seconds(call, seconds):
    time.sleep(SETTLE_SECONDS)
    call()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
