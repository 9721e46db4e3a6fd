import os
import subprocess
import sys
from pathlib import Path

import pytest

from unfreeze.engine.cpu import cache

TESTS = Path(__file__).parent
posix = pytest.mark.skipif(os.name != "posix", reason="needs mprotect and file modes")


def fenced(*arguments, **settings):
    paths = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | settings | {"PYTHONPATH": paths}
    return subprocess.run([sys.executable, *arguments], cwd=TESTS, env=environment, capture_output=True, text=True)


@posix
def test_kernels_stay_inside_their_buffers():
    files = ["test_random_programs.py", "test_compiled_engine.py", "test_training.py"]
    chosen = "values_and_gradients or (256 and (boundaries or width)) or winograd or bytes or fine_tuned or label"
    done = fenced("-m", "pytest", "-q", "-x", "-p", "guard_pages", *files, "-k", chosen, UNFREEZE_TEST_PROGRAMS="12")
    assert done.returncode == 0, done.stdout + done.stderr


@posix
def test_the_fences_catch_a_kernel_that_strays():
    code = """
import guard_pages, unfreeze as uf
from unfreeze.engine.compiler import fusion
offset = fusion.flat_offset
fusion.flat_offset = lambda index, shape: offset(index, shape) + 1
graph = uf.Graph()
graph.run({"x": [1, 2, 3]}, -graph.placeholder("x", "float32", (None,)), "compiled")
"""
    assert fenced("-c", code).returncode < 0


@posix
def test_the_cache_is_private_and_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("UNFREEZE_CACHE_DIR", str(tmp_path))
    keys = [str(digit) * 64 for digit in range(3)]
    for age, key in enumerate(keys):
        cache.write(key, b"code" * 17)
        os.utime(tmp_path / key, (1000 - age, 1000 - age))
    (tmp_path / "notes.txt").write_text("not ours" * 100)
    cache.trim(250)
    assert [cache.read(key) for key in keys] == [b"code" * 17] * 2 + [None]
    assert (tmp_path / "notes.txt").exists()
    (tmp_path / keys[0]).chmod(0o666)
    assert cache.read(keys[0]) is None
