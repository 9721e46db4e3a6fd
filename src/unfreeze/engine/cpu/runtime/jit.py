"""LLVM text in, the address of machine code out. Equal text compiles once, and is then read from the cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import llvmlite
import llvmlite.binding as llvm

from unfreeze._util.building import building
from unfreeze._version import __version__
from unfreeze.engine import cache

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


@functools.cache
def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _addresses_near() -> bool:
    """Near addresses save x86 an instruction and a register for each constant. Only ELF objects are tested so."""
    return bool(llvm.get_process_triple().startswith("x86_64") and llvm.get_object_format() == "ELF")


def _new_machine(level: int) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = _processor()
    model = {"reloc": "pic", "codemodel": "small"} if _addresses_near() else {}
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=level, jit=True, **model)


_machine = functools.cache(_new_machine)


class _Library:
    """Functions that are unloaded together, as LLVM cannot unload one alone."""

    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()
        # llvmlite's own memory manager keeps an object's sections together. None leaves the choice to llvmlite.
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(0), _addresses_near() or None)

    def load(self, key: str, code: bytes) -> None:
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()
        self.addresses[key] = self.engine.get_function_address(f"k{key}")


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


def _free(manager: llvm.ModulePassManager) -> None:
    """Its own `close` finds an empty `_dispose` in another base class first, and so leaks tens of kilobytes."""
    if dispose := getattr(llvm.NewPassManager, "_dispose", None):
        dispose(manager)
        manager.detach()


def object_code(text: str, optimise: bool, machine: llvm.TargetMachine) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if optimise:
            options = llvm.create_pipeline_tuning_options(speed_level=1)
            options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = (
                options.loop_interleaving
            ) = False
            passes = llvm.create_pass_builder(machine, options)
            manager = passes.getModulePassManager()
            manager.run(module, passes)
            _free(manager)
        return bytes(machine.emit_object(module))


def _without_call_stubs(text: str) -> str:
    """The loader reserves room for the addresses of C functions only if the code reads them from its table itself."""
    flags = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'
    return re.sub(r"^(declare [^@]*@(?!llvm\.).*)$", r"\1 nonlazybind", text, flags=re.MULTILINE) + f"\n{flags}\n"


def address_of(text: str, optimise: bool = True) -> int:
    """Compiles a module and returns where its function `@entry` is. Outside `with_own_code`, it stays for ever."""
    statistics.requested += 1
    if (address := _lasting.get((text, optimise))) is not None:
        return address
    with building:
        source = _without_call_stubs(text) if _addresses_near() else text
        setting = (__version__, llvmlite.__version__, llvm.get_process_triple(), *_processor(), str(optimise))
        key = hashlib.sha256("\n".join((*setting, source)).encode()).hexdigest()
        library = next((library for library in reversed(_libraries) if key in library.addresses), None)
        if library is None:
            if (code := cache.read(key)) is None:
                code = object_code(source.replace("@entry(", f"@k{key}("), optimise, _machine(2 if optimise else 0))
                cache.write(key, code)
                statistics.compiled += 1
            else:
                statistics.read_from_disk += 1
            (library := _library_with_room()).load(key, code)
        if _borrowed:
            _borrowed[-1].add(library)
        else:
            _pinned.add(library)
            _lasting[text, optimise] = library.addresses[key]
        return library.addresses[key]
