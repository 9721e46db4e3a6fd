"""A GPU on the CPU. The back end runs unchanged, with stand-ins for its libraries and g++ in place of NVRTC."""

import contextlib
import functools
import sys

import pytest

from tests.engine.cuda.emulator import kernels, libraries
from unfreeze.engine.cuda import cublas, gpu, nvrtc

_gpus = functools.cache(gpu.Gpu)


@contextlib.contextmanager
def emulated():
    """Gives the stand-in for CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", libraries.cupy)
        patch.setattr(cublas, "open_library", lambda: libraries.cublas)
        patch.setattr(nvrtc, "compile_module", kernels.compile_module)
        patch.setattr(gpu, "_opened", _gpus)
        yield libraries.cupy
