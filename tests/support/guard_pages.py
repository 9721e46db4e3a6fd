"""Under `fences`, every buffer of generated code borders on a page that kills the process when touched.

Each call runs twice: with the buffers pushed against the page before them, and against the page after them.
As a pytest plugin (`-p tests.support.guard_pages`), this fences every test.
"""

import ctypes
import mmap
import os
from contextlib import contextmanager
from unittest import mock

from unfreeze.core import sizes
from unfreeze.engine import fingerprint
from unfreeze.engine.compiler.ir.loops import THREADS, Buffer
from unfreeze.engine.cpu.codegen import driver, steps
from unfreeze.engine.cpu.runtime import plan

PAGE = mmap.PAGESIZE
AVAILABLE = os.name == "posix"
libc = ctypes.CDLL(None) if AVAILABLE else None
plan_arena, build, enter, run_code = steps.plan_arena, plan.Plan.__init__, plan.Plan._enter, driver.run_code
seat, layouts = plan.Plan.seat, []


def fenced(nbytes, at_end):
    inner = -(-nbytes // PAGE) * PAGE
    memory = mmap.mmap(-1, inner + 2 * PAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(start + PAGE, 0xFF, inner)  # NaN, or -1, to whatever reads before writing
    for fence in (start, start + PAGE + inner):
        assert libc.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(PAGE), 0) == 0
    return memory, start + PAGE + (inner - nbytes if at_end else 0)


def arena_without_tenants(steps, example):
    for buffer in (buffer for buffers in steps for buffer in buffers if buffer.home == "arena"):
        buffer.home = "temporary"
    return plan_arena(steps, example)


def build_and_keep_layout(self, *args, **options):
    build(self, *args, **options)
    self.layout = layouts.pop()


def buffers_and_lengths(self, frame):
    known = {atom: frame[word] for atom, word in self._symbol_words.items()} | {THREADS: frame[self._threads_word]}
    buffers = {word: key for key, word in self.layout.words.items() if isinstance(key, Buffer)}
    return buffers, {word: sizes.substitute(buffer.nbytes, known) for word, buffer in buffers.items()}


def seat_fenced(self, shapes):
    """A script moves the inputs and outputs itself, within the fenced buffers of the plan that runs it."""
    self._idle.append(workspace := self._workspace())  # so that it is the one to be taken
    result, frame = seat(self, shapes), workspace.frame
    buffers, lengths = buffers_and_lengths(self, frame)
    own = {word: fenced(lengths[word], True) for word in buffers if buffers[word].home in ("temporary", "array")}
    for word, (_, address) in own.items():
        ctypes.memmove(address, frame[word] if buffers[word].home == "array" else address, lengths[word])
        frame[word] = address
    workspace.fences = own
    return result


def enter_fenced(self, workspace):
    frame = workspace.frame
    buffers, lengths = buffers_and_lengths(self, frame)
    homes = {word: frame[word] for word, buffer in buffers.items() if buffer.home != "temporary"}
    try:
        for at_end in (False, True):
            fences = {word: fenced(length, at_end) for word, length in lengths.items()}
            for word, (_, address) in fences.items():
                frame[word] = address
                ctypes.memmove(address, homes.get(word, address), lengths[word])
            enter(self, workspace)
        for word, home in homes.items():
            if ctypes.string_at(home, lengths[word]) != ctypes.string_at(frame[word], lengths[word]):
                assert buffers[word].home != "input"
                ctypes.memmove(home, frame[word], lengths[word])
    finally:
        for word, home in homes.items():
            frame[word] = home


@contextmanager
def fences():
    """A plan that is built in here must also run in here, and no other may."""
    with (
        mock.patch.object(steps, "plan_arena", arena_without_tenants),
        mock.patch.multiple(plan.Plan, __init__=build_and_keep_layout, _enter=enter_fenced, seat=seat_fenced),
        mock.patch.object(plan.Plan, "direct_call", return_value=None),
        mock.patch.object(fingerprint, "of_program", return_value=None),
        mock.patch.object(driver, "run_code", lambda layout, *args: layouts.append(layout) or run_code(layout, *args)),
    ):
        yield


def pytest_configure(config):
    (everywhere := fences()).__enter__()
    config.add_cleanup(lambda: everywhere.__exit__(None, None, None))
