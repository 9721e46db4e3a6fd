"""How much a file may ask for while it loads, so that a small one cannot take hours or all memory.

Each limit is far above what real models need, and an environment variable changes it. Graphs that a program builds
are not limited.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from unfreeze._util.errors import UnfreezeError

DEFAULTS = {
    "UNFREEZE_MAX_DEPTH": 100,
    "UNFREEZE_MAX_NODES": 1_000_000,
    "UNFREEZE_MAX_BYTES": 2**30,
    "UNFREEZE_MAX_ITERATIONS": None,
}
DEPTH, NODES, BYTES, ITERATIONS = DEFAULTS
GROWTH = 20
"""Besides what BYTES allows, files may grow to this many times their size."""
_NODES_PER_PASS, _PASSES_PER_NODE = 500, 30
"""Nested loops multiply the passes over a body. A file gets some from NODES, and more for each node that it has."""
_NODES_PER_BUILT, _BUILT_PER_NODE = 100, 1000
"""The same for the nodes that its nodes become, whose number an attribute may decide."""

K = TypeVar("K", bound=Hashable)


class LimitError(UnfreezeError):
    """Not a ValueError, so that no reader takes it for a node that might fit in another way."""


def setting(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return DEFAULTS[name]
    if not text.isdecimal():
        raise LimitError(f"expected the environment variable {name} to be a whole number, got {text!r}")
    return int(text)


@dataclass
class _Budget:
    limits: dict[str, int]
    files: dict[Hashable, int] = field(default_factory=dict)
    file_bytes: int = 0
    nodes: int = 0
    nbytes: int = 0
    depth: int = 0
    passes: int = 0
    built: int = 0

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise LimitError(
            f"{problem}, which is past the limit; if you trust the file, "
            f"set the environment variable {name} to more than {self.limits[name]}"
        )


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def enforced() -> Iterator[None]:
    """Surrounds the loading of one model, or the late translation of one node. Elsewhere, the checks do nothing."""
    token = _budget.set(_budget.get() or _Budget({name: setting(name) or 0 for name in (DEPTH, NODES, BYTES)}))
    try:
        yield
    finally:
        _budget.reset(token)


def note_file(identity: Hashable, size: int) -> None:
    if (budget := _budget.get()) is not None:
        budget.file_bytes += size - budget.files.get(identity, 0)
        budget.files[identity] = size


def reserve(nbytes: int, what: str) -> None:
    """Is called before making something whose size the file merely states."""
    if (budget := _budget.get()) is not None:
        budget.nbytes += max(nbytes, 0)
        if budget.nbytes > budget.limits[BYTES] + GROWTH * budget.file_bytes:
            budget.refuse(BYTES, f"{what} would bring it to {budget.nbytes:,} bytes")


def require_nodes(count: int, what: str = "nodes") -> None:
    if (budget := _budget.get()) is not None:
        budget.nodes = max(budget.nodes, count)
        if count > budget.limits[NODES]:
            budget.refuse(NODES, f"it has {count:,} {what}")


def require_formula(length: int) -> None:
    """A few nodes that square a symbolic size again and again would make a formula of any length."""
    if (budget := _budget.get()) is not None and length > budget.limits[NODES]:
        budget.refuse(NODES, f"the formula for one of its sizes grows to {length:,} symbols")


def require_depth(depth: int) -> None:
    if (budget := _budget.get()) is not None and depth > budget.limits[DEPTH]:
        budget.refuse(DEPTH, f"its functions, branches and loops nest {depth} deep")


def require_expansion(root: K, parts: Callable[[K], tuple[int, Iterable[K]]]) -> None:
    """Counts what calls expand to, without expanding them. `parts` gives a body's node count and the bodies it uses.

    A body that uses itself is left to the reader, which can name the node.
    """
    found: dict[K, tuple[int, int]] = {}
    path: list[K] = []

    def measure(body: K) -> tuple[int, int]:
        if body not in found:
            require_depth(len(path))
            found[body] = 0, 0
            path.append(body)
            own, used = parts(body)
            inner = list(map(measure, used))
            path.pop()
            found[body] = own + sum(count for count, _ in inner), max((depth + 1 for _, depth in inner), default=0)
        return found[body]

    count, depth = measure(root)
    require_depth(depth)
    require_nodes(count, "nodes once its functions are expanded" if depth else "nodes")


def count_pass() -> None:
    if (budget := _budget.get()) is not None:
        budget.passes += 1
        if budget.passes > budget.limits[NODES] // _NODES_PER_PASS + _PASSES_PER_NODE * budget.nodes:
            budget.refuse(NODES, f"its loops, branches and calls take {budget.passes:,} passes to work out")


def count_built() -> None:
    if (budget := _budget.get()) is not None:
        budget.built += 1
        if budget.built > budget.limits[NODES] // _NODES_PER_BUILT + _BUILT_PER_NODE * budget.nodes:
            budget.refuse(NODES, f"its {budget.nodes:,} nodes are translated into {budget.built:,} or more")


@contextmanager
def nested() -> Iterator[None]:
    """Surrounds one pass over the body of a branch, loop or call."""
    if (budget := _budget.get()) is None:
        yield
        return
    count_pass()
    require_depth(budget.depth + 1)
    budget.depth += 1
    try:
        yield
    finally:
        budget.depth -= 1


def require_room(nbytes: int, operand_bytes: int, what: str) -> None:
    """For a result. A vast one may be a mere view, and the op that reads it would then run for days."""
    reserve(nbytes, f"computing {what} from its constants")
    if nbytes > max(_machine_bytes(), operand_bytes):
        raise MemoryError(f"the result of {what} has {nbytes:,} bytes")


@functools.cache
def _machine_bytes() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, OSError, ValueError):
        return 2**44
