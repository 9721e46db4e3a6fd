import os
import subprocess
import sys

import pytest

import unfreeze as uf
from tests import ROOT
from tests.engine.test_hostile_feeds import HUGE, compiled
from tests.support.helpers import ENGINES, normal
from unfreeze import ops

posix = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def fenced(*arguments, **settings):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | settings | {"PYTHONPATH": paths}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@posix
def test_kernels_stay_inside_their_buffers():
    files = ["tests/engine/test_compiled_engine.py", "tests/train/test_training.py"]
    chosen = "(256 and (boundaries or width)) or winograd or bytes or fine_tuned or label"
    done = fenced("-m", "pytest", "-q", "-x", "-p", "tests.support.guard_pages", *files, "-k", chosen)
    assert done.returncode == 0, done.stdout + done.stderr


@posix
def test_the_fences_catch_a_kernel_that_strays():
    code = """
import unfreeze as uf
from tests.support import guard_pages
from unfreeze.engine.compiler.ir import groups
offset = groups.flat_offset
groups.flat_offset = lambda index, shape: offset(index, shape) + 1
graph = uf.Graph()
with guard_pages.fences():
    graph.run({"x": [1, 2, 3]}, -graph.placeholder("x", "float32", (None,)), "compiled")
"""
    assert fenced("-c", code).returncode < 0


TOO_LARGE = {
    "padding": lambda x: ops.pad(x, [(HUGE, HUGE), (0, 0)]),
    "padding that wraps round to nothing": lambda x: ops.pad(
        ops.pad(x, [(HUGE, HUGE), (0, 0)]), [(HUGE, HUGE), (0, 0)]
    ),
    "bytes that wrap round to nothing": lambda x: ops.broadcast_to(x[0, 0], (2**31, 2**31)),
    "elements that wrap round": lambda x: ops.broadcast_to(x[0, 0], (2**32, 2**32 + 1)) + 1,
    "tiles": lambda x: ops.tile(x, (2**31, 2**31)),
    "a stored temporary": lambda x: ops.cumsum(ops.broadcast_to(x[0], (HUGE, 4)))[0],
    "a count": lambda x: ops.iota(ops.size(x) * 2**58),
    "a product": lambda x: ops.broadcast_to(x[0], (HUGE, 4)) @ normal(4, 4),
    "a count from data": lambda x: ops.iota(ops.cast(ops.abs(x[0, 0]) * 1e30, "int64")),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_tensor_that_no_memory_could_hold_is_refused(name, engine):
    with pytest.raises(uf.UnfreezeError):
        compiled(TOO_LARGE[name], normal(1, 1))(normal(2, 4), engine=engine)
