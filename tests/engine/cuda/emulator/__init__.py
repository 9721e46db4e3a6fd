"""A GPU on the CPU. The back end runs unchanged, with stand-ins for its libraries and g++ in place of NVRTC."""

import contextlib
import functools
import sys

import pytest

from tests.engine.cuda.emulator import kernels, libraries
from unfreeze.engine.cuda import gpu, nvrtc

_gpus = functools.cache(gpu.Gpu)


@contextlib.contextmanager
def emulated():
    """Gives the stand-in for CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in libraries.MODULES.items():
            patch.setitem(sys.modules, name, module)
        patch.setattr(nvrtc, "compile_module", kernels.compile_module)
        patch.setattr(gpu, "_opened", _gpus)
        yield libraries.cupy
