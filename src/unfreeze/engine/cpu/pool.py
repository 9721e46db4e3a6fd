"""The thread pool. Workers live in generated code without the GIL: they spin briefly after a job, and then sleep.

The launching thread offers a job to every worker, takes tasks itself, and then withdraws the offers that nobody has
accepted, so it never waits for a worker that has yet to wake. Sleep uses CPython's locks, which are portable.
"""

from __future__ import annotations

import ctypes
import os
import threading

import llvmlite.binding as llvm

from unfreeze.engine.cpu import jit
from unfreeze.engine.threads import get_threads

# The pool's memory, in 8-byte words. Words that different threads write are 128 bytes apart.
_WORKERS, _ACQUIRE, _RELEASE, _YIELD, _BUSY, _KERNEL, _ARGUMENTS, _COUNT, _GRAIN = range(9)
_LINE = 16
_NEXT_TASK = _LINE
"""After it, worker `i` (from 1) has its state at `_LINE * (i + 1)`, and its lock in the next word."""
_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)
_SPINS = 10_000
_SPINS_BEFORE_YIELDING = 256


def _word(name: str, number: int) -> str:
    return f"%{name}.at = getelementptr i64, ptr %pool, i64 {number}"


def _shared_code(triple: str) -> str:
    pauses = {
        "x86_64": ("llvm.x86.sse2.pause()", "llvm.x86.sse2.pause()"),
        "aarch64": ("llvm.aarch64.hint(i32)", "llvm.aarch64.hint(i32 1)"),
    }
    declared, called = pauses.get(triple.split("-")[0].replace("arm64", "aarch64"), ("llvm.donothing()",) * 2)
    return f"""
declare void @{declared}
define internal void @pause(ptr %pool, i64 %spins) {{
  call void @{called}
  %phase = urem i64 %spins, {_SPINS_BEFORE_YIELDING}
  %tired = icmp eq i64 %phase, {_SPINS_BEFORE_YIELDING - 1}
  br i1 %tired, label %give_way, label %done
give_way:  ; on a busy machine, the thread that we wait for may need this core
  {_word("yield", _YIELD)}
  %yield = load ptr, ptr %yield.at
  %ignored = call i32 %yield()
  br label %done
done:
  ret void
}}
define internal ptr @state(ptr %pool, i64 %worker) {{
  %line = add i64 %worker, 1
  %at = getelementptr [{_LINE} x i64], ptr %pool, i64 %line
  ret ptr %at
}}
define internal void @take_tasks(ptr %pool, i64 %thread) {{
  {_word("kernel", _KERNEL)}
  {_word("arguments", _ARGUMENTS)}
  {_word("count", _COUNT)}
  {_word("grain", _GRAIN)}
  {_word("next", _NEXT_TASK)}
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %count = load i64, ptr %count.at
  %grain = load i64, ptr %grain.at
  br label %claim
claim:
  %begin = atomicrmw add ptr %next.at, i64 %grain monotonic
  %more = icmp slt i64 %begin, %count
  br i1 %more, label %run, label %done
run:
  %full = add i64 %begin, %grain
  %end = call i64 @llvm.smin.i64(i64 %full, i64 %count)
  call void %kernel(ptr %arguments, i64 %begin, i64 %end, i64 %thread)
  br label %claim
done:
  ret void
}}
"""


_WORKER = f"""
define void @entry(ptr %pool, i64 %thread) {{
  %state = call ptr @state(ptr %pool, i64 %thread)
  %lock.at = getelementptr i64, ptr %state, i64 1
  {_word("acquire", _ACQUIRE)}
  br label %idle
idle:
  br label %spin
spin:
  %spins = phi i64 [0, %idle], [%spins.next, %wait]
  %seen = load atomic i64, ptr %state monotonic, align 8
  %offered = icmp eq i64 %seen, {_OFFERED}
  br i1 %offered, label %accept, label %wait
wait:
  call void @pause(ptr %pool, i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, {_SPINS}
  br i1 %patient, label %spin, label %tire
tire:
  %tired = cmpxchg ptr %state, i64 {_IDLE}, i64 {_ASLEEP} seq_cst seq_cst
  %may_sleep = extractvalue {{i64, i1}} %tired, 1
  br i1 %may_sleep, label %sleep, label %idle
sleep:
  %acquire = load ptr, ptr %acquire.at
  %lock = load ptr, ptr %lock.at
  %woken = call i32 %acquire(ptr %lock, i32 1)
  br label %idle
accept:
  %accepted = cmpxchg ptr %state, i64 {_OFFERED}, i64 {_WORKING} seq_cst seq_cst
  %mine = extractvalue {{i64, i1}} %accepted, 1
  br i1 %mine, label %work, label %idle
work:
  call void @take_tasks(ptr %pool, i64 %thread)
  store atomic i64 {_IDLE}, ptr %state release, align 8
  br label %idle
}}
"""

_LAUNCH = f"""
define void @entry(ptr %pool, ptr %kernel, ptr %arguments, i64 %count, i64 %grain) {{
  {_word("workers", _WORKERS)}
  {_word("release", _RELEASE)}
  {_word("busy", _BUSY)}
  {_word("kernel", _KERNEL)}
  {_word("arguments", _ARGUMENTS)}
  {_word("count", _COUNT)}
  {_word("grain", _GRAIN)}
  {_word("next", _NEXT_TASK)}
  %workers = load i64, ptr %workers.at
  %large = icmp sgt i64 %count, %grain
  %staffed = icmp sgt i64 %workers, 0
  %worthwhile = and i1 %large, %staffed
  br i1 %worthwhile, label %reserve, label %alone
reserve:
  %reserved = cmpxchg ptr %busy.at, i64 0, i64 1 acquire monotonic
  %free = extractvalue {{i64, i1}} %reserved, 1
  br i1 %free, label %publish, label %alone
alone:
  call void %kernel(ptr %arguments, i64 0, i64 %count, i64 0)
  ret void
publish:
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %count, ptr %count.at
  store i64 %grain, ptr %grain.at
  store i64 0, ptr %next.at
  br label %offer
offer:
  %i = phi i64 [1, %publish], [%i.next, %offered]
  %i.state = call ptr @state(ptr %pool, i64 %i)
  %before = atomicrmw xchg ptr %i.state, i64 {_OFFERED} seq_cst
  %asleep = icmp eq i64 %before, {_ASLEEP}
  br i1 %asleep, label %wake, label %offered
wake:
  %lock.at = getelementptr i64, ptr %i.state, i64 1
  %lock = load ptr, ptr %lock.at
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %offered
offered:
  %i.next = add i64 %i, 1
  %i.more = icmp slt i64 %i, %workers
  br i1 %i.more, label %offer, label %help
help:
  call void @take_tasks(ptr %pool, i64 0)
  br label %collect
collect:
  %j = phi i64 [1, %help], [%j.next, %collected]
  %j.state = call ptr @state(ptr %pool, i64 %j)
  %withdrawn = cmpxchg ptr %j.state, i64 {_OFFERED}, i64 {_IDLE} seq_cst seq_cst
  br label %await
await:
  %waits = phi i64 [0, %collect], [%waits.next, %again]
  %now = load atomic i64, ptr %j.state acquire, align 8
  %working = icmp eq i64 %now, {_WORKING}
  br i1 %working, label %again, label %collected
again:
  call void @pause(ptr %pool, i64 %waits)
  %waits.next = add i64 %waits, 1
  br label %await
collected:
  %j.next = add i64 %j, 1
  %j.more = icmp slt i64 %j, %workers
  br i1 %j.more, label %collect, label %finish
finish:
  store atomic i64 0, ptr %busy.at release, align 8
  ret void
}}
"""


def _python_function(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


class Pool:
    """`launch` is the address of `void(pool, kernel, arguments, count, grain)`. A second caller works alone."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.launch = jit.address_of(_shared_code(llvm.get_process_triple()) + _LAUNCH)
        size, pointer = ctypes.c_size_t, ctypes.c_void_p
        # Never freed, since the workers run until the process ends.
        self.address: int = ctypes.CFUNCTYPE(pointer, size, size)(_python_function("PyMem_RawCalloc"))(
            _LINE * (threads + 1), 8
        )
        words = (ctypes.c_int64 * (_LINE * (threads + 1))).from_address(self.address)
        words[_ACQUIRE], words[_RELEASE] = map(_python_function, ("PyThread_acquire_lock", "PyThread_release_lock"))
        give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        words[_YIELD] = ctypes.cast(give_way, pointer).value or 0
        new_lock = ctypes.PYFUNCTYPE(pointer)(_python_function("PyThread_allocate_lock"))
        for worker in range(1, threads):
            words[_LINE * (worker + 1) + 1] = lock = new_lock()
            ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(words[_ACQUIRE])(lock, 1)
            serve = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(
                jit.address_of(_shared_code(llvm.get_process_triple()) + _WORKER)
            )
            threading.Thread(target=serve, args=(self.address, worker), name=f"unfreeze-{worker}", daemon=True).start()
        words[_WORKERS] = threads - 1


_pools: dict[int, Pool] = {}
_creation = threading.Lock()


def shared_pool() -> Pool:
    """The pool for the present thread count. Those for earlier counts sleep."""
    if (threads := get_threads()) not in _pools:
        with _creation:
            if threads not in _pools:
                _pools[threads] = Pool(threads)
    return _pools[threads]


def _forget_pools() -> None:
    """A forked child has none of the workers, and starts its own."""
    global _creation
    _creation = threading.Lock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
