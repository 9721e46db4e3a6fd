"""LLVM text in, the address of machine code out. Equal text compiles once, and is then read from the cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import threading
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from unfreeze._version import __version__
from unfreeze.engine.cpu import cache


@dataclass
class Statistics:
    requested: int = 0
    compiled: int = 0
    read_from_disk: int = 0


statistics = Statistics()
_lock = threading.Lock()
_addresses: dict[str, int] = {}
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@functools.cache
def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _new_machine(level: int) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = _processor()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=level, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(0))
    ctypes.pythonapi.Py_IncRef(
        ctypes.py_object(engine)
    )  # never freed: pool threads may still be running its code while the interpreter exits
    return engine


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
            passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))


def address_of(text: str, optimise: bool = True) -> int:
    """Compiles a module and returns where its function `@entry` is."""
    with _lock:
        statistics.requested += 1
        if text not in _addresses:
            setting = (__version__, llvmlite.__version__, llvm.get_process_triple(), *_processor(), str(optimise))
            key = hashlib.sha256("\n".join((*setting, text)).encode()).hexdigest()
            if (code := cache.read(key)) is None:
                code = object_code(text.replace("@entry(", f"@k{key}("), optimise, _machine(2 if optimise else 0))
                cache.write(key, code)
                statistics.compiled += 1
            else:
                statistics.read_from_disk += 1
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[text] = _engine().get_function_address(f"k{key}")
        return _addresses[text]
