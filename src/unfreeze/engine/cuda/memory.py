"""What lies on a GPU: parameters, constants, kernels, the arena, and the arrays that callers lend."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from unfreeze._util.errors import FeedError
from unfreeze.core import residency
from unfreeze.core.dtypes import Array, DType
from unfreeze.engine.cuda import nvrtc
from unfreeze.engine.cuda.gpu import Gpu, gpu_at
from unfreeze.engine.threads import get_threads

_KERNELS_WORTH_A_THREAD = 8
_DLPACK_KINDS = 2, 13
"""Device memory and managed memory."""


class Parameter(residency.Mirror):
    def __init__(self, gpu: Gpu, array: Array) -> None:
        self.gpu, self.memory = gpu, gpu.allocate(array.nbytes, "the parameters and the optimiser's state")
        super().__init__(array)

    def exclusive(self) -> Any:
        return self.gpu.turn()

    def _send(self, array: Array) -> None:
        self.gpu.send(self.memory.ptr, array)

    def _fetch(self, array: Array) -> None:
        assert array.flags.carray, "a parameter must be writable, aligned and contiguous"
        self.gpu.download(array, self.memory.ptr)


class Constant:
    def __init__(self, gpu: Gpu, array: Array) -> None:
        self._source = array  # its address is our key, which no other array may get meanwhile
        self.memory = gpu.allocate(array.nbytes, "the weights")
        gpu.send(self.memory.ptr, array)


class Arena:
    """The temporary memory of all plans on one GPU, as they run one at a time."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._idle: tuple[Any, int] = None, -1

    @contextmanager
    def lent(self, nbytes: int) -> Iterator[int]:
        """While a call waits for an op on the host, another may start, and then gets memory of its own."""
        (memory, size), self._idle = self._idle, (None, -1)
        if size < nbytes:
            del memory  # so that the old and the new one never exist together
            self._gpu.trim()
            memory, size = self._gpu.allocate(nbytes, "the activations"), nbytes
        try:
            yield memory.ptr
        finally:
            self._idle = memory, size


class Store:
    """What the plans of one GPU share. Memory is freed with the last plan that holds it, or with its parameter."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._held: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._functions: dict[tuple[str, int], Any] = {}

    def arena(self) -> Arena:
        arena: Arena = self._held.setdefault("arena", Arena(self._gpu))
        return arena

    def parameter(self, array: Array) -> Parameter:
        ours = (item for item in residency.mirrors_of(array) if isinstance(item, Parameter) and item.gpu is self._gpu)
        return next(ours, None) or Parameter(self._gpu, array)

    def constant(self, array: Array) -> Constant:
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        constant: Constant | None = self._held.get(key)
        if constant is None:
            constant = self._held[key] = Constant(self._gpu, array)
        return constant

    def functions(self, texts: Sequence[str], index_bits: int) -> list[Any]:
        if missing := [text for text in dict.fromkeys(texts) if (text, index_bits) not in self._functions]:
            count = max(min(get_threads(), len(missing) // _KERNELS_WORTH_A_THREAD), 1)
            batches = [missing[first::count] for first in range(count)]
            sources = [nvrtc.module_source(batch, index_bits) for batch in batches]
            with ThreadPoolExecutor(count) as pool:
                modules = list(pool.map(nvrtc.compile_module, sources, [self._gpu.architecture] * count))
            for batch, module in zip(batches, modules, strict=True):
                loaded = self._gpu.load(module, list(map(nvrtc.kernel_name, range(len(batch)))))
                self._functions |= {(text, index_bits): item for text, item in zip(batch, loaded, strict=True)}
        return [self._functions[text, index_bits] for text in texts]


store_of = functools.cache(Store)


def cupy_has(dtype: DType) -> bool:
    return dtype.kind in "biufc" and dtype.isbuiltin == 1


class DeviceArray(residency.Lent):
    """A contiguous CuPy array, which turns into a NumPy array where the host needs one."""

    def __init__(self, gpu: Gpu, array: Any) -> None:
        self._gpu, self.array = gpu, array
        self.shape, self.ndim, self.size, self.dtype = array.shape, array.ndim, array.size, array.dtype
        self.address: int = array.data.ptr

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        result = np.empty(self.shape, self.dtype)
        with self._gpu.turn():
            self._gpu.download(result, self.address)
        return np.asarray(result, dtype)


def borrowed(data: Any, number: int) -> Any:
    """`data` in place if it is an array on GPU `number`, and as it is if it is on the host."""
    kind, where = data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else (None, None)
    if kind not in _DLPACK_KINDS:
        return data
    if where != number:
        raise FeedError(f"expected arrays on the host or on GPU {number}, got one on GPU {where}")
    gpu = gpu_at(number)
    with gpu.turn():
        try:
            return DeviceArray(gpu, gpu.borrow(data))
        except (BufferError, TypeError, RuntimeError) as error:
            raise FeedError(f"this {type(data).__name__} cannot be read through DLPack: {error}") from None
