"""The few functions of cuBLAS that products need. CuPy's own wrappers refuse to be captured in a graph."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from unfreeze._util.extras import import_extra

_HEAD = (c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p)  # handle, two transposes, m, n, k and alpha
_MATRIX = (c_void_p, c_int, c_int)  # address, type and leading size
_MATRICES = (*_MATRIX, c_longlong)
PROTOTYPES = {
    "cublasCreate_v2": (ctypes.POINTER(c_void_p),),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (*_HEAD, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
    "cublasGemmStridedBatchedEx": (*_HEAD, *_MATRICES, *_MATRICES, c_void_p, *_MATRICES, c_int, c_int, c_int),
}
_STATUSES = {1: "NOT_INITIALIZED", 3: "ALLOC_FAILED", 7: "INVALID_VALUE", 13: "EXECUTION_FAILED", 15: "NOT_SUPPORTED"}


class CublasError(RuntimeError):
    pass


def open_library() -> Any:
    """Finds cuBLAS as CuPy does, with a package that CuPy brings."""
    finder = import_extra("cuda.pathfinder", "cuda", "device='cuda'")
    return ctypes.CDLL(finder.load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    """One handle, on the current GPU."""

    def __init__(self) -> None:
        self._library, self._handle = open_library(), c_void_p()
        for name, arguments in PROTOTYPES.items():
            getattr(self._library, name).argtypes = arguments
        self._call("cublasCreate_v2", ctypes.pointer(self._handle))

    def __call__(self, name: str, *arguments: int) -> None:
        """Calls a function whose first argument is the handle."""
        self._call(name, self._handle, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise CublasError(f"{name}: status {_STATUSES.get(status, status)}")
