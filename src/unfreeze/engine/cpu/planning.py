"""Gets a plan for a stage: from a blueprint in the cache if one fits, and otherwise from the compiler."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import os
import pickle
import time
import weakref
from collections.abc import Collection, Sequence

from unfreeze._util import collector
from unfreeze.core.program import Program
from unfreeze.core.variable import Variable
from unfreeze.engine import cache, fingerprint
from unfreeze.engine.compiler.ir.plans import PrepareCall, StageBreakError
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.cpu.blueprint import Blueprint
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.control_flow import script_for
from unfreeze.engine.cpu.runtime.plan import Plan, fits
from unfreeze.engine.threads import get_threads

_SECONDS_WORTH_STORING = 0.01
_BLUEPRINTS_PER_KEY = 8
_SIZE_CLASSES = (1, 2, 8)
"""A blueprint is right for all sizes that pass its guards, but shares out work to suit those it was made for."""

_fingerprints: weakref.WeakKeyDictionary[Program, str | None] = weakref.WeakKeyDictionary()


def make_plan(
    program: Program, shapes: Sequence[tuple[int, ...]], prepare_call: PrepareCall, invariant: Collection[Variable] = ()
) -> Plan:
    """`invariant` has the inputs that stay the same in each iteration of a loop."""
    references, vacant = References(program), None
    for key in _keys(program, shapes, invariant):
        vacant, found = key, _read(key)
        if found is None:
            break
        if isinstance(found, int):
            raise StageBreakError(program.nodes[found])
        if fits(found, shapes):
            return Plan(found, references, prepare_call, script_for)

    from unfreeze.engine.cpu import pipeline  # most of the compiler, which a stored blueprint does without

    start = time.perf_counter()
    try:
        with collector.paused():
            blueprint = pipeline.make_blueprint(program, shapes, references, invariant)
    except StageBreakError as error:
        _write(vacant, program.nodes.index(error.node), start)
        raise
    _write(vacant, blueprint, start)
    return Plan(blueprint, references, prepare_call, script_for)


def _keys(program: Program, shapes: Sequence[tuple[int, ...]], invariant: Collection[Variable]) -> list[str]:
    """The entries that may hold a blueprint for this, in the order in which they are filled."""
    if program not in _fingerprints:
        _fingerprints[program] = fingerprint.of_program(program)
    if _fingerprints[program] is None or os.environ.get("UNFREEZE_PRINT_PASSES"):
        return []
    classes = [[bisect.bisect(_SIZE_CLASSES, size) for size in shape] for shape in shapes]
    steady = [variable in invariant for variable in program.inputs]
    setting = fingerprint.of_the_compiler(), target.host(), get_threads(), _fingerprints[program], classes, steady
    return [hashlib.sha256(f"{setting} {number}".encode()).hexdigest() for number in range(_BLUEPRINTS_PER_KEY)]


_Entry = Blueprint | int
"""A number is that of the node before which the stage has to end."""


def _read(key: str) -> _Entry | None:
    """The cache gives only entries that are whole, and that no other user could have written."""
    stored = cache.read(key)
    with contextlib.suppress(Exception):
        return None if stored is None else pickle.loads(stored)
    return None


def _write(key: str | None, entry: _Entry, start: float) -> None:
    if key is not None and time.perf_counter() - start >= _SECONDS_WORTH_STORING:
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, RecursionError):
            cache.write(key, pickle.dumps(entry))
