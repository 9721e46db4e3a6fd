"""All that touches CuPy and cuBLAS. Everything else deals in addresses, and so runs without a GPU."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import EngineError, OutOfMemoryError
from unfreeze._util.extras import import_extra
from unfreeze.core.dtypes import Array, DType
from unfreeze.engine.cuda.cublas import Cublas, CublasError

_CUBLAS_WORKSPACE = 32 * 2**20
"""What NVIDIA recommends for Hopper. Without one of ours, cuBLAS would allocate inside each captured graph."""
_DEFAULT_ALGORITHM = -1


class GemmTypes(NamedTuple):
    """Two values of cudaDataType_t and one of cublasComputeType_t, and 1 and 0 in the dtype of the result."""

    operands: int
    result: int
    compute: int
    scales: Array


_SINGLE, _DOUBLE = np.array([1, 0], np.float32), np.array([1, 0], np.float64)
GEMM_TYPES = {
    "float32": GemmTypes(0, 0, 68, _SINGLE),
    "tf32": GemmTypes(0, 0, 77, _SINGLE),
    "bfloat16": GemmTypes(14, 0, 68, _SINGLE),
    "float64": GemmTypes(1, 1, 70, _DOUBLE),
}


class Operand(NamedTuple):
    """Column-major matrices, as cuBLAS takes them."""

    address: int
    transposed: bool
    leading: int
    stride: int


class Gpu:
    """One GPU, and one stream on it. All methods are for use inside `turn`."""

    def __init__(self, number: int) -> None:
        self.number, self._lock = number, threading.RLock()
        self._cupy = cupy = import_extra("cupy", "cuda", "device='cuda'")
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        try:
            count = self._runtime.getDeviceCount()
        except RuntimeError as error:
            raise EngineError(
                f"no NVIDIA GPU can be used ({error}); check that `nvidia-smi` lists one, or use device='cpu'. "
                "A driver older than 580 needs 'unfreeze[cuda12]' in place of 'unfreeze[cuda]'"
            ) from None
        if number >= count:
            raise EngineError(f"there is no GPU {number}, as CUDA sees {count}; `nvidia-smi` lists them")
        with self.turn():
            self.architecture: str = self._cuda.Device(number).compute_capability
            self._stream = self._cuda.Stream(non_blocking=True)
            try:
                self._cublas = Cublas()
            except (RuntimeError, OSError) as error:
                raise EngineError(f"cuBLAS does not load; pip install 'unfreeze[cuda]' brings it. {error}") from None
            self._workspace = self.allocate(_CUBLAS_WORKSPACE, "cuBLAS")
            self._cublas("cublasSetStream_v2", self._stream.ptr)  # first, as it resets the workspace
            self._cublas("cublasSetWorkspace_v2", self._workspace.ptr, _CUBLAS_WORKSPACE)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Makes this the current GPU, and keeps other threads out."""
        try:
            with self._lock, self._cuda.Device(self.number):
                yield
        except (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError, CublasError) as error:
            if any(word in str(error) for word in ("MemoryAllocation", "OUT_OF_MEMORY", "ALLOC_FAILED")):
                advice = "stop other programs that use it, or use smaller batches"
                raise OutOfMemoryError(f"GPU {self.number} has too little memory ({error}); {advice}") from None
            raise EngineError(f"GPU {self.number} failed with {error}") from error

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Lets other threads in while the host works, which may need a lock that one of them holds."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _follow_caller(self) -> None:
        """CuPy's pool and DLPack order their work on the caller's stream, so ours has to wait for that."""
        self._stream.wait_event(self._cuda.get_current_stream().record())

    @contextmanager
    def _allocating(self, nbytes: int, purpose: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, OverflowError):
            free, total = self._runtime.memGetInfo()
            raise OutOfMemoryError(
                f"GPU {self.number} has too little memory for {purpose}: {nbytes / 2**20:,.0f} MiB are needed, and "
                f"{free / 2**20:,.0f} of {total / 2**20:,.0f} are free. Use smaller batches, or in training "
                "accumulate= or recompute=True, or unfreeze fewer weights"
            ) from None
        self._follow_caller()

    def allocate(self, nbytes: int, purpose: str) -> Any:
        """Memory that lives as long as what is returned, whose `ptr` is its address."""
        with self._allocating(nbytes, purpose):
            return self._cuda.alloc(max(nbytes, 1))

    def trim(self) -> None:
        """Hands the pool's unused memory back to the driver."""
        self._cupy.get_default_memory_pool().free_all_blocks()

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        """A CuPy array, whose address is `data.ptr`."""
        with self._allocating(int(np.prod(shape, dtype=float)) * dtype.itemsize, "a result"):
            return self._cupy.empty(tuple(shape), dtype)

    def borrow(self, data: Any) -> Any:
        """A CuPy array with the memory of any array on this GPU. Only one that is not contiguous is copied."""
        array = self._cupy.from_dlpack(data)
        with self._allocating(array.nbytes, "a feed"):
            return array if array.flags.c_contiguous else array.copy(order="C")

    def upload(self, address: int, array: Array) -> None:
        """`array` must be contiguous, and stay as it is until `synchronize`."""
        if array.size:
            kind = self._runtime.memcpyHostToDevice
            self._runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, kind, self._stream.ptr)

    def send(self, address: int, array: Array) -> None:
        """Uploads any array, and waits for that."""
        dense = np.require(array, requirements="C")
        self.upload(address, dense)
        self.synchronize()

    def download(self, array: Array, address: int) -> None:
        """Fills a contiguous array, once all earlier work is done."""
        if array.size:
            kind = self._runtime.memcpyDeviceToHost
            self._runtime.memcpyAsync(array.ctypes.data, address, array.nbytes, kind, self._stream.ptr)
            self.synchronize()

    def fill(self, address: int, byte: int, count: int) -> None:
        self._runtime.memsetAsync(address, byte, count, self._stream.ptr)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def load(self, code: bytes, names: Sequence[str]) -> list[Any]:
        module = self._cuda.Module()
        module.load(code)
        return [module.get_function(name) for name in names]  # each keeps its module loaded

    def launch(self, function: Any, blocks: int, block: tuple[int, int], arguments: Sequence[int]) -> None:
        """CuPy passes each Python int in 8 bytes."""
        function((blocks,), block, tuple(arguments), stream=self._stream)

    def gemm(self, types: GemmTypes, count: int, m: int, n: int, k: int, a: Operand, b: Operand, result: int) -> None:
        """`count` products of (m, k) and (k, n), into contiguous column-major matrices."""
        one = types.scales.ctypes.data
        head = int(a.transposed), int(b.transposed), m, n, k, one
        first, second = ((item.address, types.operands, item.leading) for item in (a, b))
        into, how = (one + types.scales.itemsize, result, types.result, m), (types.compute, _DEFAULT_ALGORITHM)
        if count == 1:
            self._cublas("cublasGemmEx", *head, *first, *second, *into, *how)
        else:
            operands = *first, a.stride, *second, b.stride
            self._cublas("cublasGemmStridedBatchedEx", *head, *operands, *into, m * n, count, *how)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records what `work` launches as a CUDA graph, without running it. Returns what replays it."""
        self._stream.begin_capture()
        try:
            work()
        finally:
            graph = self._stream.end_capture()
        return functools.partial(graph.launch, self._stream)

    def seconds(self, work: Callable[[], None]) -> float:
        """Runs `work`, and waits for it."""
        start = self._stream.record()
        work()
        end = self._stream.record()
        self.synchronize()
        return float(self._cuda.get_elapsed_time(start, end)) / 1000


_opened = functools.cache(Gpu)


def gpu_at(number: int) -> Gpu:
    return _opened(number)
