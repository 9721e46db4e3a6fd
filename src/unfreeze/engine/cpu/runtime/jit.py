"""LLVM text in, the address of machine code out. Equal text compiles once, and is then read from the cache."""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import llvmlite
import llvmlite.binding as llvm

from unfreeze._util.building import building
from unfreeze._version import __version__
from unfreeze.engine import cache, progress
from unfreeze.engine.cpu.runtime import helpers, machine_code
from unfreeze.engine.cpu.runtime.machine_code import Job
from unfreeze.engine.threads import get_threads

T = TypeVar("T")

_FUNCTIONS_PER_LIBRARY = 256
_KEPT_LIBRARIES = 4
"""The newest stay loaded even if nothing uses them, as the next graph may well need the same kernels."""


@dataclass
class Statistics:
    requested: int = 0
    compiled: int = 0
    read_from_disk: int = 0


statistics = Statistics()


class _Library:
    """Functions that are unloaded together, as LLVM cannot unload one alone."""

    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()
        # llvmlite's own memory manager keeps an object's sections together. None leaves the choice to llvmlite.
        machine, own_manager = machine_code.new_machine(0), machine_code.addresses_near() or None
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, own_manager)

    def load(self, name: str, code: bytes) -> None:
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.addresses[name] = self.engine.get_function_address(name)


_libraries: list[_Library] = []
_lasting: dict[tuple[str, bool], int] = {}
"""What was asked for outside `with_own_code`."""
_pinned: set[_Library] = set()
_borrowed: list[set[_Library]] = []
"""What each call of `with_own_code` that is under way has used. They all belong to the thread that is building."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_libraries))  # other threads may still run this code as Python exits


def _library_with_room() -> _Library:
    if not _libraries or len(_libraries[-1].addresses) >= _FUNCTIONS_PER_LIBRARY:
        _libraries.append(_Library())
        for old in _libraries[:-_KEPT_LIBRARIES]:
            if not (old.owners or any(old in used for used in (_pinned, *_borrowed))):
                _libraries.remove(old)
                old.engine.close()
    return _libraries[-1]


def with_own_code(make: Callable[[], T]) -> T:
    """The addresses that `make` asks for are good only while its result lives. Then their code can be unloaded."""
    with building:
        _borrowed.append(used := set[_Library]())
        try:
            owner = make()
            for library in used:
                library.owners.add(owner)
            return owner
        finally:
            _borrowed.pop()


def _job(text: str, optimise: bool) -> Job:
    setting = (__version__, llvmlite.__version__, llvm.get_process_triple(), *machine_code.processor(), str(optimise))
    return Job(text, optimise, "k" + hashlib.sha256("\n".join((*setting, text)).encode()).hexdigest())


def _holder(job: Job) -> _Library | None:
    return next((library for library in reversed(_libraries) if job.name in library.addresses), None)


def _compiled(jobs: list[Job]) -> Iterator[tuple[Job, bytes]]:
    left = dict.fromkeys(jobs)
    if count := helpers.helpers_for(jobs, get_threads()):
        for job, code in helpers.compiled_by_helpers(jobs, count):
            del left[job]
            yield job, code
    for job in left:
        yield job, machine_code.for_this_processor(job)


def _load(jobs: Iterable[Job]) -> dict[Job, int]:
    addresses: dict[Job, int] = {}

    def keep(job: Job, library: _Library, code: bytes | None = None) -> None:
        if code is not None:
            library.load(job.name, code)
        (_borrowed[-1] if _borrowed else _pinned).add(library)
        addresses[job] = library.addresses[job.name]

    missing = []
    for job in dict.fromkeys(jobs):
        if (library := _holder(job)) is not None:
            keep(job, library)
        elif (code := cache.read(job.name[1:])) is not None:
            statistics.read_from_disk += 1
            keep(job, _library_with_room(), code)
        else:
            missing.append(job)
    for done, (job, code) in enumerate(_compiled(missing)):
        progress.report("kernel", done, len(missing))
        cache.write(job.name[1:], code)
        statistics.compiled += 1
        keep(job, _library_with_room(), code)
    return addresses


def addresses_of(modules: Sequence[tuple[str, bool]]) -> list[int]:
    """Compiles texts, each optimised or not, and returns where their functions `@entry` are.

    Outside `with_own_code`, they stay for ever.
    """
    statistics.requested += len(modules)
    with building:
        jobs = [_job(*module) for module in modules]
        addresses = _load(jobs)
        return [addresses[job] for job in jobs]


def address_of(text: str, optimise: bool = True) -> int:
    """`addresses_of` for one text, which is quick to ask for again."""
    if (address := _lasting.get((text, optimise))) is None:
        with building:
            (address,) = addresses_of([(text, optimise)])
            if not _borrowed:
                _lasting[text, optimise] = address
    return address
