"""Threads that share a graph, children of `fork`, and processes that share the kernel cache."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unfreeze as uf
from tests.engine.test_compiled_engine import PROGRAM, in_new_process
from tests.support.helpers import assert_matches, normal
from unfreeze import ops
from unfreeze.engine import cache

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and file modes")


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("restless_threads")
def test_threads_meet_in_every_first_step_of_a_graph():
    """There are stages that data ends, a loop, a NumPy fallback and a second plan; and some calls fail."""
    graph = uf.Graph()
    x, i = graph.placeholder("x", "float32", (None, 5)), graph.placeholder("i", "int64", (None,))
    swept = ops.scan(lambda total, row: (total * 0.5 + row, total), np.zeros(5, np.float32), x)[1]
    y = ops.cumprod(ops.take(swept, i), 1) + ops.sum(ops.boolean_mask(x, x > 0))
    start = threading.Barrier(6)

    def call(number, engine):
        feeds = {x: normal(2 + number % 5, 5, seed=number), i: [0, 99 if number % 7 == 6 else 1][number % 2 :]}
        try:
            return (
                graph.run(feeds, y, engine)[y.name] if number % 3 else graph.gradients(feeds, y, "x", None, engine)["x"]
            )
        except uf.IndexRangeError:
            return np.array(-1)

    def calls(first):
        start.wait()
        return [call(number, "compiled") for number in range(first, 90, 6)]

    with ThreadPoolExecutor(6) as threads:
        for first, results in enumerate(threads.map(calls, range(6))):
            for number, got in zip(range(first, 90, 6), results, strict=True):
                assert_matches(got, call(number, "reference"))


@posix
def test_a_child_can_use_the_graph_that_another_thread_was_compiling():
    code = """
import signal, threading, time
from unfreeze.engine.cpu import pipeline
lower, inside = pipeline.make_blueprint, threading.Event()
def slowly(*args):
    if not inside.is_set():
        inside.set()
        time.sleep(0.3)
    return lower(*args)
pipeline.make_blueprint = slowly
threading.Thread(target=digest).start()
inside.wait()
if os.fork() == 0:
    signal.alarm(100)
    threading.Thread(target=lambda: (print(digest(), flush=True), os._exit(0))).start()
    time.sleep(100)
print(os.wait()[1], digest())
"""
    from_child, status, from_parent = in_new_process(code)
    assert (status, from_child) == ("0", from_parent)


def test_processes_fill_one_cache_at_once(tmp_path):
    settings = os.environ | {"UNFREEZE_CACHE_DIR": str(tmp_path / "new" / "folder")}
    command = [sys.executable, "-c", PROGRAM + "print(digest())"]
    processes = [subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    digests = {process.communicate()[0].strip() for process in processes}
    assert [process.returncode for process in processes] == [0] * 3
    assert in_new_process("print(digest(), jit.statistics.compiled)", **settings) == [*digests, "0"]
    assert not list(tmp_path.rglob("*.partial"))


KEY = "a" * 64


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNFREEZE_CACHE_DIR", str(tmp_path / "cache"))
    cache.write(KEY, b"code")
    assert cache.read(KEY) == b"code"
    return tmp_path / "cache"


@posix
def test_the_cache_is_private(folder, monkeypatch):
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / KEY)] == [0o700, 0o600]
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
        assert cache.read(KEY) is None
    (folder / KEY).chmod(0o666)
    assert cache.read(KEY) is None


@posix
@pytest.mark.parametrize("stand_in", ["folder", "pipe", "dangling link", "another entry"])
def test_something_else_in_the_place_of_an_entry_is_a_miss(folder, stand_in):
    key = "b" * 64
    make = {"folder": os.mkdir, "pipe": os.mkfifo, "dangling link": lambda path: path.symlink_to("absent")}
    make.get(stand_in, (folder / KEY).rename)(folder / key)
    assert cache.read(key) is None
    cache.write(key, b"new")
    cache.trim(0)


@posix
def test_a_read_only_cache_is_still_read(folder):
    folder.chmod(0o500)
    try:
        cache.write("b" * 64, b"more")
        cache.trim(10**6)
        assert cache.read(KEY) == b"code"
    finally:
        folder.chmod(0o700)


def test_writing_keeps_the_cache_bounded_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "_LARGEST_TOTAL", 1000)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 4)
    (folder / "notes.txt").write_text("not ours" * 1000)
    for number in range(60):
        cache.write(key := f"{number:064x}", b"x" * 68)
        os.utime(folder / key, (number, number))
    assert len(list(folder.iterdir())) <= 1 + 11 + 4
    assert cache.read(f"{55:064x}") == b"x" * 68
    assert (folder / "notes.txt").exists()
