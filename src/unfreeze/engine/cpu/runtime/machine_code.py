"""LLVM text in, object code out. This is all that a helper process imports, so it needs nothing but llvmlite."""

from __future__ import annotations

import functools
import pickle
import re
import sys
from typing import NamedTuple

import llvmlite.binding as llvm


class Job(NamedTuple):
    """A module whose function `@entry` is to be called `name`."""

    text: str
    optimise: bool
    name: str


@functools.cache
def processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def addresses_near() -> bool:
    """Near addresses save x86 an instruction and a register for each constant. Only ELF objects are tested so."""
    return bool(llvm.get_process_triple().startswith("x86_64") and llvm.get_object_format() == "ELF")


def new_machine(level: int) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = processor()
    model = {"reloc": "pic", "codemodel": "small"} if addresses_near() else {}
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=level, jit=True, **model)


_machine = functools.cache(new_machine)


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


def for_this_processor(job: Job) -> bytes:
    text = _without_call_stubs(job.text) if addresses_near() else job.text
    return object_code(text.replace("@entry(", f"@{job.name}("), job.optimise, _machine(2 if job.optimise else 0))


def serve() -> None:
    """A helper's life: it answers each job on its standard input, until that is closed."""
    while True:
        pickle.dump(for_this_processor(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
