"""What can be known of the CUDA back end with NVIDIA's real libraries and no GPU."""

import ctypes
import inspect
import itertools
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import architectures
import numpy as np
import pytest

import unfreeze as uf
from tests.engine.cuda.emulator import libraries
from tests.ops.samples import SAMPLES
from tests.support.sample_graphs import build
from unfreeze.engine.compiler.ir.loops import STATUS
from unfreeze.engine.compiler.passes.lowering import StageBreakError
from unfreeze.engine.compiler.rules import RULES
from unfreeze.engine.cuda import launches, nvrtc
from unfreeze.engine.cuda.blueprint import Blueprint, CublasCall, DeviceStep, buffers_of
from unfreeze.engine.cuda.cublas import PROTOTYPES
from unfreeze.engine.cuda.plan import _Sizes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the test extra has NVIDIA's libraries on Linux only")


def blueprint_of(prepared, inputs, precision="float32"):
    shapes = tuple(array.shape for array in inputs)
    return Blueprint(prepared.runner.program, shapes, precision), shapes


def training_step(model, feeds, optimizer, precision="float32"):
    built = architectures.Unfreeze(model, feeds, draw=lambda name, shape, *scale: np.zeros(shape, np.float32))
    return blueprint_of(*uf.Trainer(built.loss, optimizer)._session.prepare(feeds), precision)


@pytest.fixture(scope="module")
def minilm():
    return training_step(architectures.minilm, architectures.tokens(32, 128), uf.optim.AdamW())


@pytest.fixture(scope="module")
def resnet():
    return training_step(architectures.resnet50, architectures.images(2), uf.optim.SGD(lr=0.1, momentum=0.9))


def texts_of(blueprint):
    return list(dict.fromkeys(kernel.code.text for kernel in blueprint.kernels))


def assert_compiles(texts, architecture, index_bits=32):
    code = nvrtc.compile_module(nvrtc.module_source(texts, index_bits), architecture)
    assert code.startswith(b"\x7fELF")
    assert all(f"{nvrtc.kernel_name(number)}\0".encode() in code for number in range(len(texts)))


def products_of(blueprint):
    return [step.work for step in blueprint.steps if step.kind == "product"]


def test_nvrtc_compiles_the_training_step_of_minilm(minilm):
    blueprint, _ = minilm
    assert all(isinstance(step, DeviceStep) for step in blueprint.steps)
    assert all(isinstance(work, CublasCall) for work in products_of(blueprint))
    assert len(products_of(blueprint)) == 3 * (6 * 8 + 1)
    assert 5 * len(texts_of(blueprint)) < len(blueprint.kernels)  # the layers share their kernels
    assert_compiles(texts_of(blueprint), "90")

    mixed, _ = training_step(architectures.minilm, architectures.tokens(32, 128), uf.optim.AdamW(), "bfloat16")
    assert {call.left.dtype.itemsize + call.right.dtype.itemsize for call in products_of(mixed)} == {4}
    assert {buffer.dtype.name for buffer in mixed.updated} == {"float32"}
    assert_compiles([text for text in texts_of(mixed) if text not in texts_of(blueprint)], "80")


def test_nvrtc_compiles_the_training_step_of_resnet_50(resnet):
    blueprint, _ = resnet
    assert all(isinstance(step, DeviceStep) for step in blueprint.steps)
    assert {type(work) for work in products_of(blueprint)} == {CublasCall, launches.DeviceKernel}
    assert_compiles(texts_of(blueprint), "80")


def test_nvrtc_compiles_every_scalar_function_with_wide_indices():
    """One kernel for each function and dtype that the samples use, which g++ alone might accept."""
    chosen, seen = [], set()
    for sample in SAMPLES:
        if sample.name in RULES:
            graph, feeds, outputs = build(sample, "symbolic")
            try:
                blueprint, _ = blueprint_of(*graph._prepare(feeds, list(outputs)))
            except StageBreakError:
                continue
            for text in texts_of(blueprint):
                if not (uses := set(re.findall(r"const (\w+) v\d+ = .*?([a-z_]\w{2,})[(<]", text))) <= seen:
                    seen |= uses
                    chosen.append(text)
    assert {("float", "erfcf"), ("double", "erf"), ("I", "floor_quotient")} <= seen
    assert_compiles(chosen, "75", index_bits=64)


def test_what_nvrtc_refuses_is_a_clear_error():
    with pytest.raises(uf.EngineError, match="cannot compile for this GPU, which is sm_35"):
        nvrtc.compile_module("", "35")
    with pytest.raises(uf.EngineError, match="nonsense"):
        nvrtc.compile_module("nonsense;", "80")


@pytest.mark.parametrize(("batch", "length"), [(32, 128), (2, 7), (200, 3), (3, 512)])
def test_one_plan_serves_other_sizes_with_no_overlap_and_little_waste(minilm, batch, length):
    blueprint, shapes = minilm
    size = _Sizes(blueprint, tuple({(32, 128): (batch, length), (32,): (batch,)}.get(shape, shape) for shape in shapes))
    assert size.fits
    touched = [[buffer for buffer in buffers_of(step) if buffer.home == "arena"] for step in blueprint.steps]
    last, live, most = {buffer: at for at, buffers in enumerate(touched) for buffer in buffers}, set(), 0
    for at, buffers in enumerate(touched):
        live = {buffer for buffer in live.union(buffers) if last[buffer] >= at}
        spans = sorted((size.offsets[buffer], size(buffer.nbytes)) for buffer in live)
        assert all(start + nbytes <= following for (start, nbytes), (following, _) in itertools.pairwise(spans))
        most = max(most, sum(nbytes for _, nbytes in spans))
    assert most <= size.temporary_bytes < 1.25 * most


def test_parameters_are_written_only_behind_the_gate(minilm):
    blueprint, _ = minilm
    gate = [step.kind for step in blueprint.steps].index("gate")
    writers = [
        (number, step.work.code)
        for number, step in enumerate(blueprint.steps)
        if not isinstance(step.work, CublasCall)
        for place, buffer in enumerate(step.work.code.buffers)
        if buffer in blueprint.updated
        and f"const float* __restrict__ p{place}," not in step.work.code.text.replace(")", ",")
    ]
    assert len(writers) >= len(blueprint.updated) // 3  # a weight and its two moments share a kernel
    assert all(number > gate and STATUS in code.buffers for number, code in writers)


@pytest.mark.parametrize("layout", [launches.by_rows, launches.by_columns])
def test_every_layout_is_whole_warps_that_cover_the_tasks(layout):
    for tasks, length in itertools.product([0, 1, 2, 3, 31, 33, 384, 5000, 10**6, 2**31], repeat=2):
        blocks, (x, y) = layout(tasks, length)
        assert x * y in (32, 64, 128, 256, 512, 1024)
        assert 0 <= blocks * (y if layout is launches.by_rows else x) - tasks < 1024


def parameter_names(function):
    """Cython leaves a signature in the docstring, if at all."""
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except (TypeError, ValueError):
        found = re.match(r"[\w.]+\((.*)\)", function.__doc__ or "")
    declared = [part.partition("=")[0].split()[-1] for part in found[1].split(",") if part.strip()] if found else None
    return declared and [name for name in declared if name not in ("self", "*")]


def assert_stands_in(stand_in, real):
    for name, member in vars(stand_in).items():
        if name.startswith("_"):
            continue
        original = getattr(real, name)
        if isinstance(member, type) and issubclass(member, Exception):
            assert issubclass(original, member.__base__)
        elif isinstance(member, SimpleNamespace | type):
            assert_stands_in(member, original)
        elif isinstance(member, int):
            assert member == original
        elif callable(member):
            ours, theirs = parameter_names(member), parameter_names(original)
            assert theirs is None or ours == theirs[: len(ours)], name


@pytest.mark.filterwarnings("ignore:CUDA path could not be detected")
def test_the_stand_ins_have_the_names_and_signatures_of_the_real_libraries():
    import cupy
    import nvmath
    from nvmath.bindings import cublas

    assert_stands_in(libraries.cupy, cupy)
    bindings = Path(cublas.__file__).with_name("cycublas.pxd").read_text()
    for name, stand_in in vars(libraries.cublas).items():
        ours = stand_in.function
        assert ours is libraries.create or parameter_names(ours) == parameter_names(getattr(cublas, ours.__name__))
        declared = re.search(rf" {name.removesuffix('_v2')}(?:_v2)?\((.*?)\)", bindings)[1].split(",")
        wide = [bool(re.search(r"\*|long long|size_t|Handle_t|Stream_t", item)) for item in declared]
        assert [ctypes.sizeof(item) == 8 for item in PROTOTYPES[name]] == wide
    assert all(nvmath.CudaDataType[name] == code for code, (name, _) in libraries.DATA_TYPES.items())
    assert all(cublas.ComputeType[name] == code for code, name in libraries.COMPUTE_TYPES.items())
    assert (cublas.Operation.N, cublas.Operation.T, cublas.GemmAlgo.DEFAULT) == (0, 1, -1)
