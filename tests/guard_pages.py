"""A pytest plugin under which every buffer of generated code borders on a page that kills the process when touched.

Each call runs twice: with the buffers pushed against the page before them, and against the page after them.
"""

import ctypes
import mmap

from unfreeze.core import sizes
from unfreeze.engine.compiler.loops import THREADS, Buffer
from unfreeze.engine.cpu import driver, plan

PAGE = mmap.PAGESIZE
libc = ctypes.CDLL(None)
plan_arena, build, enter, run_code = plan.plan_arena, plan.Plan.__init__, plan.Plan._enter, driver.run_code
layouts = []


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


def build_and_keep_layout(self, *args):
    build(self, *args)
    self.layout = layouts.pop()


def enter_fenced(self, workspace, entry):
    if entry is not self._run:  # a scan moves its buffers itself; its first step has been fenced
        return enter(self, workspace, entry)
    frame = workspace.frame
    known = {atom: frame[word] for atom, word in self._symbol_words.items()} | {THREADS: frame[self._threads_word]}
    buffers = {word: key for key, word in self.layout.words.items() if isinstance(key, Buffer)}
    lengths = {word: sizes.substitute(buffer.nbytes, known) for word, buffer in buffers.items()}
    homes = {word: frame[word] for word, buffer in buffers.items() if buffer.home != "temporary"}
    try:
        for at_end in (False, True):
            fences = {word: fenced(length, at_end) for word, length in lengths.items()}
            for word, (_, address) in fences.items():
                frame[word] = address
                ctypes.memmove(address, homes.get(word, address), lengths[word])
            enter(self, workspace, entry)
        for word, home in homes.items():
            if ctypes.string_at(home, lengths[word]) != ctypes.string_at(frame[word], lengths[word]):
                assert buffers[word].home != "input"
                ctypes.memmove(home, frame[word], lengths[word])
    finally:
        for word, home in homes.items():
            frame[word] = home


plan.plan_arena, plan.Plan.__init__, plan.Plan._enter = arena_without_tenants, build_and_keep_layout, enter_fenced
driver.run_code = lambda layout, *args: layouts.append(layout) or run_code(layout, *args)
