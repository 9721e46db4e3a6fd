"""Measures how long a model takes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unfreeze._util.errors import CompilerFaultError, GraphError
from unfreeze.api.graph import Graph, Keys
from unfreeze.core.feeds import Feeds
from unfreeze.engine.choice import Engine

_FEWEST_RUNS, _MOST_RUNS = 5, 100_000


@dataclass(frozen=True)
class Latency:
    """In seconds."""

    first_run: float
    """With planning and compiling. It is not among `runs`, nor is the run after it."""
    runs: tuple[float, ...]

    @property
    def median(self) -> float:
        return self.percentile(50)

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.runs, percent))


def benchmark(
    graph: Graph,
    feeds: Feeds | None = None,
    outputs: Keys | None = None,
    *,
    runs: int | None = None,
    seconds: float = 2.0,
    engine: Engine = "auto",
    device: str = "cpu",
    progress: Callable[[float], object] | None = None,
) -> Latency:
    """Times `graph.run`, `runs` times or else for about `seconds`. `progress` is told the share that is done."""
    if (runs is not None and runs < 1) or not seconds > 0:
        raise GraphError(f"expected at least one run and a time above 0, got runs={runs} and seconds={seconds}")

    def timed() -> float:
        start = time.perf_counter()
        graph.run(feeds, outputs, engine, device=device)
        return time.perf_counter() - start

    first_run = timed()
    if engine == "auto":  # it starts a small model on NumPy, which is not where it stays
        with contextlib.suppress(CompilerFaultError):
            graph.explain(feeds, outputs, device=device)
    timed()
    times: list[float] = []
    done = spent = 0.0
    while done < 1:
        times.append(timed())
        spent += times[-1]
        by_time = max(min(spent / seconds, len(times) / _FEWEST_RUNS), len(times) / _MOST_RUNS)
        done = min(by_time if runs is None else len(times) / runs, 1)
        if progress is not None:
            progress(done)
    return Latency(first_run, tuple(times))
