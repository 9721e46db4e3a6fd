"""Stand-ins for the parts of CuPy and cuBLAS that unfreeze calls, under their real names and signatures.

They are as strict as CUDA allows: work waits until its stream is synchronised, new memory holds NaN, and a capture
refuses what would break it.
"""

import collections
import contextlib
import ctypes
import math
import time
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.engine.cuda.emulator.kernels import Module

machine = SimpleNamespace(gpus=2, capability="80", capacity=2**32, allocations={}, counts=collections.Counter())
"""What tests may set, and `counts` of what was done."""
_streams = weakref.WeakValueDictionary()
_capturing = set()


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


def _require_on_device(address, nbytes):
    assert any(0 <= address - start <= size - nbytes for start, size in list(machine.allocations.items()))


class MemoryPointer:
    def __init__(self, size):
        assert not _capturing, "memory was allocated inside a capture"
        if size > memGetInfo()[0]:
            raise MemoryError
        self._bytes = np.full(size + 256, 0xFF, np.uint8)
        self.ptr = self._bytes.ctypes.data + -self._bytes.ctypes.data % 256
        machine.allocations[self.ptr] = size
        weakref.finalize(self, machine.allocations.pop, self.ptr)


def alloc(size):
    return MemoryPointer(size)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self._pending, self._captured = id(self), [], None
        _streams[self.ptr] = self

    def _enqueue(self, kind, work):
        if self._captured is None:
            machine.counts[kind] += 1
        (self._pending if self._captured is None else self._captured).append(work)

    def synchronize(self):
        assert self._captured is None, "a capturing stream was synchronised"
        pending, self._pending = self._pending, []
        for work in pending:
            work()

    def record(self, event=None):
        event = SimpleNamespace(stream=self)
        self._enqueue("event", lambda: setattr(event, "time", time.perf_counter()))
        return event

    def wait_event(self, event):
        self._enqueue("event", event.stream.synchronize)

    def begin_capture(self, mode=None):
        self._captured = []
        _capturing.add(self)

    def end_capture(self):
        _capturing.remove(self)
        graph, self._captured = Graph(self._captured), None
        return graph


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        stream._enqueue("graph", lambda: [work() for work in self._work])


_default_stream = Stream()


def get_current_stream(device_id=-1):
    return _default_stream


def get_elapsed_time(start_event, end_event):
    return 1000 * (end_event.time - start_event.time)


class Device(contextlib.nullcontext):
    def __init__(self, device=None):
        super().__init__()

    @property
    def compute_capability(self):
        return machine.capability


def getDeviceCount():  # noqa: N802
    if not machine.gpus:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return machine.gpus


def memGetInfo():  # noqa: N802
    return machine.capacity - sum(list(machine.allocations.values())), machine.capacity


def memcpyAsync(dst, src, size, kind, stream):  # noqa: N802
    assert not _capturing
    _require_on_device({1: dst, 2: src}[kind], size)
    machine.counts[{1: "bytes up", 2: "bytes down"}[kind]] += size
    _streams[stream]._enqueue("copy", lambda: ctypes.memmove(dst, src, size))


def memsetAsync(ptr, value, size, stream):  # noqa: N802
    _require_on_device(ptr, size)
    _streams[stream]._enqueue("fill", lambda: ctypes.memset(ptr, value, size))


def _view(address, dtype, shape, strides):
    """`strides` count elements."""
    dtype = np.dtype(dtype)
    nbytes = dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))) * all(shape)
    _require_on_device(address, nbytes)
    flat = np.frombuffer((ctypes.c_char * nbytes).from_address(address), f"V{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(flat, shape, [step * dtype.itemsize for step in strides]).view(dtype)


class ndarray:  # noqa: N801
    def __init__(self, data, array):
        self.data, self._array = data, array
        for name in ("shape", "ndim", "size", "dtype", "nbytes", "flags"):
            setattr(self, name, getattr(array, name))

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def transpose(self):
        return ndarray(self.data, self._array.T)

    def copy(self, order="C"):
        result = empty(self.shape, self.dtype)
        _default_stream._enqueue("copy", lambda: np.copyto(result._array, self._array))
        return result

    def get(self):
        _default_stream.synchronize()
        return self._array.copy()


def empty(shape, dtype=float):
    data = alloc(max(math.prod(shape) * np.dtype(dtype).itemsize, 1))
    return ndarray(data, _view(data.ptr, dtype, [math.prod(shape)], [1]).reshape(shape))


def asarray(a):
    result = empty(a.shape, a.dtype)
    _default_stream._enqueue("copy", lambda: np.copyto(result._array, a))
    return result


def from_dlpack(array):
    return ndarray(array.data, array._array)


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


_handles = [None]


def create(handle):
    _handles.append(SimpleNamespace(stream=_default_stream, workspace=None))
    handle[0] = len(_handles) - 1


def set_stream(handle, stream_id):
    _handles[handle].stream, _handles[handle].workspace = _streams[stream_id], None


def set_workspace(handle, workspace, workspace_size_in_bytes):
    _require_on_device(workspace, workspace_size_in_bytes)
    _handles[handle].workspace = workspace


DATA_TYPES = {0: ("CUDA_R_32F", np.float32), 1: ("CUDA_R_64F", np.float64), 14: ("CUDA_R_16BF", ml_dtypes.bfloat16)}
COMPUTE_TYPES = {68: "COMPUTE_32F", 70: "COMPUTE_64F", 77: "COMPUTE_32F_FAST_TF32"}


def gemm_ex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, b, btype, ldb, beta, c, ctype, ldc, compute_type, algo
):
    operands = a, atype, lda, 0, b, btype, ldb, 0, beta, c, ctype, ldc, 0
    gemm_strided_batched_ex(handle, transa, transb, m, n, k, alpha, *operands, 1, compute_type, algo)


def gemm_strided_batched_ex(
    handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb, stride_b, beta, c, ctype, ldc,
    stride_c, batch_count, compute_type, algo,
):  # fmt: skip
    assert _handles[handle].workspace or not _capturing
    assert (atype, btype, ctype, compute_type) in {(0, 0, 0, 68), (0, 0, 0, 77), (14, 14, 0, 68), (1, 1, 1, 70)}
    assert min(m, n, k, batch_count) > 0
    assert algo == -1

    def matrices(address, type, transposed, rows, columns, leading, stride):
        assert leading >= (columns if transposed else rows)
        steps = (leading, 1) if transposed else (1, leading)
        return _view(address, DATA_TYPES[type][1], (batch_count, rows, columns), (stride, *steps))

    left, right = matrices(a, atype, transa, m, k, lda, stride_a), matrices(b, btype, transb, k, n, ldb, stride_b)
    result = matrices(c, ctype, 0, m, n, ldc, stride_c)
    scalar = np.ctypeslib.as_ctypes_type(result.dtype)
    assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)

    def rounded(x):
        x = x.astype(result.dtype)
        return (x.view(np.uint32) & 0xFFFFE000).view(np.float32) if compute_type == 77 else x

    def run():
        with np.errstate(all="ignore"):
            result[...] = rounded(left) @ rounded(right)

    _handles[handle].stream._enqueue("gemm", run)


def _namespace(*members, **others):
    return SimpleNamespace(**{member.__name__: member for member in members}, **others)


runtime = _namespace(
    CUDARuntimeError, getDeviceCount, memGetInfo, memcpyAsync, memsetAsync, memcpyHostToDevice=1, memcpyDeviceToHost=2
)
cuda = _namespace(
    Device,
    Graph,
    Module,
    Stream,
    alloc,
    get_current_stream,
    get_elapsed_time,
    runtime=runtime,
    driver=_namespace(CUDADriverError),
)
cupy = _namespace(asarray, empty, from_dlpack, get_default_memory_pool, ndarray, cuda=cuda)


class _CFunction:
    """Takes its arguments as C would, by the types that it has been given."""

    def __init__(self, function):
        self.function, self.argtypes = function, ()

    def __call__(self, *arguments):
        received = []
        ctypes.CFUNCTYPE(None, *self.argtypes)(lambda *values: received.extend(values))(*arguments)
        self.function(*received)
        return 0


cublas = SimpleNamespace(
    cublasCreate_v2=_CFunction(create),
    cublasSetStream_v2=_CFunction(set_stream),
    cublasSetWorkspace_v2=_CFunction(set_workspace),
    cublasGemmEx=_CFunction(gemm_ex),
    cublasGemmStridedBatchedEx=_CFunction(gemm_strided_batched_ex),
)
