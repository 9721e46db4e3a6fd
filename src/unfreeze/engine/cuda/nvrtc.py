"""Compiles kernels with NVRTC, which needs no GPU.

CuPy's own wrapper is not used, because it always flushes subnormal numbers to zero.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import Any

from unfreeze._util.errors import EngineError
from unfreeze._util.extras import import_extra
from unfreeze.engine import cache

# An element that two kernels compute must get the same bits in both, which contraction would not promise.
_OPTIONS = ("--std=c++17", "--fmad=false")


def kernel_name(number: int) -> str:
    return f"unfreeze_{number}"


@functools.cache
def _prelude() -> str:
    return (resources.files("unfreeze.engine.cuda") / "prelude.cuh").read_text()


def module_source(texts: Sequence[str], index_bits: int) -> str:
    kernels = [text.replace("KERNEL", kernel_name(number), 1) for number, text in enumerate(texts)]
    return "\n\n".join([_prelude(), f"typedef i{index_bits} I;\ntypedef u{index_bits} U;", *kernels])


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status != 0:
        raise EngineError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def compile_module(source: str, architecture: str) -> bytes:
    """Machine code for an architecture such as "90". Unlike PTX, it also loads with a driver older than NVRTC."""
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda", "device='cuda'")
    try:
        version, supported = nvrtc.nvrtcVersion()[1:], _result(nvrtc.nvrtcGetSupportedArchs())
    except RuntimeError as error:
        raise EngineError(f"NVRTC does not load; pip install 'unfreeze[cuda]' brings it. {error}") from None
    if int(architecture) not in supported:
        raise EngineError(
            f"NVRTC {version[0]}.{version[1]} cannot compile for this GPU, which is sm_{architecture}; "
            "an old GPU needs 'unfreeze[cuda12]', and a new one the latest 'unfreeze[cuda]'"
        )
    options = [option.encode() for option in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
    key = hashlib.sha256(repr((version, options, source)).encode()).hexdigest()
    if (code := cache.read(key)) is not None:
        return code
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytearray(_result(nvrtc.nvrtcGetProgramLogSize(program)))
            _result(nvrtc.nvrtcGetProgramLog(program, log))
            raise EngineError(f"NVRTC refused a generated kernel:\n{log.decode(errors='replace')[:4000]}")
        cubin = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.write(key, code := bytes(cubin))
    return code
