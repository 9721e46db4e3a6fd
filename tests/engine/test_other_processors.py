"""Code for processors and systems that this machine is not. It is compiled here, and not run."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import unfreeze as uf
from tests.engine.test_narrow import four_bits, whole
from tests.support.small_models import tokens, transformer
from unfreeze import ops
from unfreeze.core.registry import OPS
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.runtime import jit, machine_code, pool, scripts
from unfreeze.ops.quantized.quantization import dequantize


@pytest.fixture
def assembly(monkeypatch):
    """Gives all the code that `work` asks for, as another processor's assembly."""

    def compile_for(triple, cpu, host, work):
        modules = {pool._shared_code(triple) + code: True for code in (pool._LAUNCH, pool._WORKER)}
        modules[scripts.FOLLOW] = True
        pool.shared_pool()
        monkeypatch.setattr(target, "host", lambda: host)
        addresses_of = jit.addresses_of

        def note(texts):
            modules.update(texts)
            # Planning runs the driver, and no kernel.
            return [0 if optimise else addresses_of([(text, optimise)])[0] for text, optimise in texts]

        monkeypatch.setattr(jit, "addresses_of", note)
        work()

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=2)
        monkeypatch.setattr(machine, "emit_object", lambda module: machine.emit_assembly(module).encode())
        return "".join(machine_code.object_code(text, optimise, machine).decode() for text, optimise in modules.items())

    return compile_for


@pytest.mark.parametrize(
    ("triple", "cpu", "vectors", "multiply_add"),
    [
        ("x86_64-pc-windows-msvc", "haswell", (32, 16), r"vfmadd\d+ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", (64, 32), r"vfmadd\d+ps.*zmm"),
        ("arm64-apple-darwin", "apple-m1", (16, 32), r"fmla.*4s"),
    ],
    ids=["AVX2 on Windows", "AVX-512 on Linux", "NEON on macOS"],
)
def test_a_model_compiles_to_vector_code(triple, cpu, vectors, multiply_add, tmp_path, assembly):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    code = assembly(triple, cpu, target.Target(*vectors), lambda: graph.explain(tokens(2, 9)))
    assert len(re.findall(multiply_add, code)) > 100


@pytest.mark.parametrize(
    ("triple", "cpu", "host", "instructions"),
    [
        ("x86_64-linux-gnu", "alderlake", (32, 16, "x86", True, np.dtype("uint8")), "vpdpbusd.*ymm vcvtph2ps"),
        ("x86_64-linux-gnu", "cascadelake", (64, 32, "x86", True, np.dtype("uint8")), "vpdpbusd.*zmm vpdpwssd.*zmm"),
        ("x86_64-linux-gnu", "skylake-avx512", (64, 32, "x86", True), "vpmaddubsw.*zmm vpmaddwd.*zmm"),
        ("arm64-apple-darwin", "apple-m1", (16, 32, "arm", True, np.dtype("int8")), "sdot fcvtl"),
    ],
    ids=["AVX-VNNI", "AVX-512 VNNI", "AVX-512", "NEON"],
)
def test_narrow_layers_compile_to_the_instructions_that_are_made_for_them(triple, cpu, host, instructions, assembly):
    graph, feeds = uf.Graph(), {"levels": np.ones((7, 256), np.uint8), "x": np.ones((1, 256), np.float32)}
    levels, x = (graph.placeholder(name, array.dtype, array.shape) for name, array in feeds.items())
    real = dequantize(levels, np.float32(0.1), np.uint8(3), dtype="float32")
    outputs = [
        x @ ops.transpose(four_bits(graph)),
        x @ ops.cast(graph.constant("h", np.eye(256, dtype=np.float16)), "float32"),
    ]
    for weight, zero in ((whole("int8", 256, 64) // 2, None), (whole("uint8", 256, 64), np.uint8(9))):
        outputs.append(
            real @ dequantize(graph.constant(weight.dtype.name, weight), np.float32(2), zero, dtype="float32")
        )
    code = assembly(triple, cpu, target.Target(*host), lambda: graph.explain(feeds, outputs))
    assert [item for item in instructions.split() if not re.search(item, code)] == []


_BOTH_WIDTHS = "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 floor fmod log log1p pow rint sin"
_BOTH_WIDTHS += " sinh tan tanh trunc"
WINDOWS_EXPORTS = {name + suffix for name in _BOTH_WIDTHS.split() for suffix in ("", "f")} | {"hypot", "memcpy"}
"""Of the 64-bit ucrtbase.dll. Its `hypotf`, `fabsf`, `ldexpf` and `frexpf` exist only in headers."""


@pytest.mark.parametrize(("cpu", "vectors"), [("haswell", (32, 16)), ("x86-64", (16, 16))])
def test_code_for_windows_calls_only_what_its_c_library_exports(cpu, vectors, assembly):
    graph, outputs = uf.Graph(), []
    feeds = {dtype: np.ones(8, dtype) for dtype in ("float32", "float64")}
    for dtype in feeds:
        x = graph.placeholder(dtype, dtype, (8,))
        for name in (*C_LIBRARY, "power", "mod", "round", "floor", "abs", "sqrt"):
            operands = (x, x + 1) if name in ("hypot", "atan2", "power", "mod") else (x,)
            outputs.append(OPS[name](*operands))
    code = assembly("x86_64-pc-windows-msvc", cpu, target.Target(*vectors), lambda: graph.explain(feeds, outputs))
    called = set(re.findall(r"(?:callq|jmpq?|movabsq)\s+[*$]?([a-z]\w+)", code)) - set(re.findall(r"(?m)^(\w+):", code))
    assert {"sinf", "hypot"} <= called <= WINDOWS_EXPORTS


@pytest.mark.parametrize(("cpu", "vectors"), [("haswell", (32, 16)), ("skylake-avx512", (64, 32))])
def test_a_division_by_a_size_calls_no_library(cpu, vectors, assembly):
    """If LLVM can follow the reciprocal through a loop, it calls `__udivti3`, which few processes have loaded."""
    graph = uf.Graph()
    heads = graph.placeholder("x", "float32", ("batch", 9, "length", 64))
    rows = ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (-1, 576))
    y = ops.transpose(rows) @ ops.reshape(graph.placeholder("g", "float32", ("batch", "length", 8)), (-1, 8))
    feeds = {"x": np.ones((4, 9, 37, 64), np.float32), "g": np.ones((4, 37, 8), np.float32)}
    code = assembly("x86_64-unknown-linux-gnu", cpu, target.Target(*vectors), lambda: graph.explain(feeds, y))
    assert "mulx" in code
    assert re.findall(r"__\w+ti3", code) == []
