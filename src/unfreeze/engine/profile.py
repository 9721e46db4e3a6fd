"""Where the time goes: each kernel with the nodes that were fused into it, and each node that ran by NumPy."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from unfreeze.core.variable import Node


@dataclass(frozen=True)
class Event:
    kind: str
    """`product`, `pack`, `loops`, `scatter` or `index check` if generated; `numpy` or `control flow` if not."""
    nodes: tuple[str, ...]
    start: float
    seconds: float
    operations: int = 0
    """The multiplications and additions of a product."""


recording: ContextVar[list[Event] | None] = ContextVar("recording", default=None)


def timing(node: Node) -> AbstractContextManager[None]:
    events = recording.get()
    return nullcontext() if events is None else _timing(node, events)


@contextmanager
def _timing(node: Node, events: list[Event]) -> Iterator[None]:
    start, count = time.perf_counter(), len(events)
    yield
    kind = "numpy" if len(events) == count else "control flow"
    events.append(Event(kind, (repr(node),), start, time.perf_counter() - start))


@dataclass
class Profile:
    events: list[Event] = field(default_factory=list)

    def table(self, rows: int | None = 20) -> str:
        """The costliest kernels and nodes. Loops and branches are left out, as their bodies are listed."""
        groups = defaultdict(list)
        for event in self.events:
            if event.kind != "control flow":
                groups[event.kind, event.nodes].append(event)
        seconds = {key: sum(event.seconds for event in events) for key, events in groups.items()}
        lines = [f"{'ms':>9} {'share':>6} {'calls':>6} {'GFLOP/s':>8}  {'kind':<11}  nodes"]
        for key in sorted(seconds, key=seconds.__getitem__, reverse=True)[:rows]:
            (kind, nodes), spent = key, seconds[key] or 1e-9
            rate = f"{operations / spent / 1e9:.0f}" if (operations := sum(e.operations for e in groups[key])) else ""
            named = ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
            share = spent / (sum(seconds.values()) or 1e-9)
            lines.append(f"{1e3 * spent:9.3f} {share:6.1%} {len(groups[key]):6} {rate:>8}  {kind:<11}  {named}")
        return "\n".join(lines)

    __str__ = table

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, for Perfetto or chrome://tracing."""
        origin = min((event.start for event in self.events), default=0)
        spans = [
            {"name": event.nodes[0] if event.nodes else event.kind, "cat": event.kind, "ph": "X", "pid": 0, "tid": 0}
            | {"ts": 1e6 * (event.start - origin), "dur": 1e6 * event.seconds, "args": {"nodes": event.nodes}}
            for event in self.events
        ]
        Path(path).write_text(json.dumps({"traceEvents": spans}))


@contextmanager
def profile() -> Iterator[Profile]:
    """Records every run, gradient and training step that this thread makes inside the block."""
    result = Profile()
    token = recording.set(result.events)
    try:
        yield result
    finally:
        recording.reset(token)
