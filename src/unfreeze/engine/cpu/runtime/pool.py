"""The thread pool. Workers live in generated code without the GIL: they spin briefly after a job, and then sleep.

The launching thread offers a job to every worker, takes tasks itself, and then withdraws the offers that nobody has
accepted, so it never waits for a worker that has yet to wake. Sleep uses CPython's locks, which are portable.

Each thread starts on its own run of the tasks, the same in every job, so that what one kernel wrote or read is still in
that core's cache for the next. Every other job goes through the runs backward, to meet the freshest data first. A
thread that is done helps with the others' runs.
"""

from __future__ import annotations

import ctypes
import os
import threading

import llvmlite.binding as llvm

from unfreeze._util.building import building
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.threads import get_threads

# The pool's memory, in 8-byte words. Words that different threads write are 128 bytes apart.
_LINE = 16
_THREADS, _ACQUIRE, _RELEASE, _YIELD = range(4)
_BUSY, _BACKWARD = _LINE, _LINE + 1
# Then each thread has a line, with all that it needs to start on a job.
_STATE, _LOCK, _NEXT, _END, _KERNEL, _ARGUMENTS, _GRAIN, _CREW, _MIRROR = range(9)
_IDLE, _ASLEEP, _OFFERED, _WORKING = range(4)
_SPINS = 10_000
_SPINS_BEFORE_YIELDING = 256


def _word(name: str, number: int, line: str = "pool") -> str:
    return f"%{name}.at = getelementptr i64, ptr %{line}, i64 {number}"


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
define internal ptr @state(ptr %pool, i64 %thread) {{
  %line = add i64 %thread, 2
  %at = getelementptr [{_LINE} x i64], ptr %pool, i64 %line
  ret ptr %at
}}
define internal void @take_tasks(ptr %pool, i64 %thread) {{
start:
  %own = call ptr @state(ptr %pool, i64 %thread)
  {_word("kernel", _KERNEL, "own")}
  {_word("arguments", _ARGUMENTS, "own")}
  {_word("grain", _GRAIN, "own")}
  {_word("crew", _CREW, "own")}
  %kernel = load ptr, ptr %kernel.at
  %arguments = load ptr, ptr %arguments.at
  %grain = load i64, ptr %grain.at
  %crew = load i64, ptr %crew.at
  br label %visit
visit:
  %owner = phi i64 [%thread, %start], [%owner.next, %exhausted]
  %run = call ptr @state(ptr %pool, i64 %owner)
  {_word("next", _NEXT, "run")}
  {_word("last", _END, "run")}
  {_word("mirror", _MIRROR, "run")}
  %last = load i64, ptr %last.at
  %mirror = load i64, ptr %mirror.at
  %backward = icmp ne i64 %mirror, 0
  br label %look
look:
  %next = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %last, %next
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %exhausted
claim:  ; shares shrink toward the end, so that all threads finish together
  %quarter = lshr i64 %left, 2
  %share = call i64 @llvm.smax.i64(i64 %quarter, i64 %grain)
  %begin = atomicrmw add ptr %next.at, i64 %share monotonic
  %full = add i64 %begin, %share
  %end = call i64 @llvm.smin.i64(i64 %full, i64 %last)
  %begin.mirrored = sub i64 %mirror, %end
  %end.mirrored = sub i64 %mirror, %begin
  %from = select i1 %backward, i64 %begin.mirrored, i64 %begin
  %to = select i1 %backward, i64 %end.mirrored, i64 %end
  call void %kernel(ptr %arguments, i64 %from, i64 %to, i64 %thread)
  br label %look
exhausted:
  %neighbour = add i64 %owner, 1
  %wraps = icmp eq i64 %neighbour, %crew
  %owner.next = select i1 %wraps, i64 0, i64 %neighbour
  %round = icmp eq i64 %owner.next, %thread
  br i1 %round, label %done, label %visit
done:
  ret void
}}
"""


_WORKER = f"""
define void @entry(ptr %pool, i64 %thread) {{
  %state = call ptr @state(ptr %pool, i64 %thread)
  {_word("lock", _LOCK, "state")}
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
  {_word("threads", _THREADS)}
  {_word("release", _RELEASE)}
  {_word("busy", _BUSY)}
  %threads = load i64, ptr %threads.at
  %shares = sdiv i64 %count, %grain
  %crew = call i64 @llvm.smin.i64(i64 %threads, i64 %shares)
  %workers = sub i64 %crew, 1
  %worthwhile = icmp sgt i64 %workers, 0
  br i1 %worthwhile, label %reserve, label %alone
reserve:
  %reserved = cmpxchg ptr %busy.at, i64 0, i64 1 acquire monotonic
  %free = extractvalue {{i64, i1}} %reserved, 1
  br i1 %free, label %turn, label %alone
alone:
  call void %kernel(ptr %arguments, i64 0, i64 %count, i64 0)
  ret void
turn:
  {_word("backward", _BACKWARD)}
  %forward = load i64, ptr %backward.at
  %backward = xor i64 %forward, 1
  store i64 %backward, ptr %backward.at
  br label %publish
publish:
  %t = phi i64 [0, %turn], [%t.next, %publish]
  %first = phi i64 [0, %turn], [%last, %publish]
  %t.next = add i64 %t, 1
  %undealt = sub i64 %count, %first
  %takers = sub i64 %crew, %t
  %length = udiv i64 %undealt, %takers
  %last = add i64 %first, %length
  %line = call ptr @state(ptr %pool, i64 %t)
  {_word("next", _NEXT, "line")}
  {_word("last", _END, "line")}
  {_word("kernel", _KERNEL, "line")}
  {_word("arguments", _ARGUMENTS, "line")}
  {_word("grain", _GRAIN, "line")}
  {_word("crew", _CREW, "line")}
  {_word("mirror", _MIRROR, "line")}
  %ends = add i64 %first, %last
  %mirror = mul i64 %ends, %backward
  store i64 %mirror, ptr %mirror.at
  store i64 %first, ptr %next.at
  store i64 %last, ptr %last.at
  store ptr %kernel, ptr %kernel.at
  store ptr %arguments, ptr %arguments.at
  store i64 %grain, ptr %grain.at
  store i64 %crew, ptr %crew.at
  %t.more = icmp slt i64 %t, %workers
  br i1 %t.more, label %publish, label %offer
offer:
  %i = phi i64 [1, %publish], [%i.next, %offered]
  %i.state = call ptr @state(ptr %pool, i64 %i)
  %before = atomicrmw xchg ptr %i.state, i64 {_OFFERED} seq_cst
  %asleep = icmp eq i64 %before, {_ASLEEP}
  br i1 %asleep, label %wake, label %offered
wake:
  {_word("lock", _LOCK, "i.state")}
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
        memory = ctypes.CFUNCTYPE(pointer, size, size)(_python_function("PyMem_RawCalloc"))(_LINE * (threads + 3), 8)
        self.address: int = memory + -memory % (8 * _LINE)
        words = (ctypes.c_int64 * (_LINE * (threads + 2))).from_address(self.address)
        words[_ACQUIRE], words[_RELEASE] = map(_python_function, ("PyThread_acquire_lock", "PyThread_release_lock"))
        give_way = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
        words[_YIELD] = ctypes.cast(give_way, pointer).value or 0
        new_lock = ctypes.PYFUNCTYPE(pointer)(_python_function("PyThread_allocate_lock"))
        for worker in range(1, threads):
            words[_LINE * (worker + 2) + _LOCK] = lock = new_lock()
            ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(words[_ACQUIRE])(lock, 1)
            serve = ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(
                jit.address_of(_shared_code(llvm.get_process_triple()) + _WORKER)
            )
            threading.Thread(target=serve, args=(self.address, worker), name=f"unfreeze-{worker}", daemon=True).start()
        words[_THREADS] = threads


_pools: dict[int, Pool] = {}


def shared_pool() -> Pool:
    """The pool for the present thread count. Those for earlier counts sleep."""
    if (threads := get_threads()) not in _pools:
        with building:
            if threads not in _pools:
                _pools[threads] = Pool(threads)
    return _pools[threads]


def _forget_pools() -> None:
    """A forked child has none of the workers, and starts its own."""
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
