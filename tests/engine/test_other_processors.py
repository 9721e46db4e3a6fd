"""Code for processors and systems that this machine is not. It is compiled here, and not run."""

import re

import llvmlite.binding as llvm
import pytest

import unfreeze as uf
from tests.support.small_models import tokens, transformer
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime import jit, plan, pool


@pytest.mark.parametrize(
    ("triple", "cpu", "vectors", "multiply_add"),
    [
        ("x86_64-pc-windows-msvc", "haswell", (32, 16), r"vfmadd\d+ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", (64, 32), r"vfmadd\d+ps.*zmm"),
        ("arm64-apple-darwin", "apple-m1", (16, 32), r"fmla.*4s"),
    ],
    ids=["AVX2 on Windows", "AVX-512 on Linux", "NEON on macOS"],
)
def test_a_model_compiles_to_vector_code(triple, cpu, vectors, multiply_add, tmp_path, monkeypatch):
    modules = {pool._shared_code(triple) + code: True for code in (pool._LAUNCH, pool._WORKER)} | {plan.REPEAT: True}
    pool.shared_pool()
    address_of = jit.address_of
    monkeypatch.setattr(target, "host", lambda: target.Target(*vectors))
    monkeypatch.setattr(
        jit, "address_of", lambda text, optimise=True: address_of(text, modules.setdefault(text, optimise))
    )
    uf.load(transformer(tmp_path / "a.onnx")).explain(tokens(2, 9))

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=2)
    monkeypatch.setattr(machine, "emit_object", lambda module: machine.emit_assembly(module).encode())
    assembly = "".join(jit.object_code(text, optimise, machine).decode() for text, optimise in modules.items())
    assert len(re.findall(multiply_add, assembly)) > 100
