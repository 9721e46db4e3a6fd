import os
import signal
import sys
import tempfile

import pytest

# Two threads, so that the pool is at work on any machine; and a cache of the tests' own, shared by their processes.
os.environ.setdefault("UNFREEZE_THREADS", "2")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if "UNFREEZE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="unfreeze-tests-")
    os.environ["UNFREEZE_CACHE_DIR"] = _cache.name
# A job that a shell starts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_unconfigure():
    if "_cache" in globals():
        _cache.cleanup()


@pytest.fixture(autouse=True)
def data_that_does_not_depend_on_the_order_of_tests():
    import numpy as np  # only now, as its threads are set above

    for name in ("tests.support.onnx_layers", "tests.ops.samples"):
        if name in sys.modules:
            sys.modules[name]._random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def stored_blueprints_only_where_asked_for(request):
    """Many tests change or watch the compiler, which a blueprint from an earlier test would go around."""
    # Not the `monkeypatch` fixture: asked for this early, it would undo a test's patches after those of its fixtures.
    with pytest.MonkeyPatch.context() as patch:
        if "stored_blueprints" not in request.fixturenames:
            patch.setattr("unfreeze.engine.fingerprint.of_program", lambda program: None)
        yield


@pytest.fixture
def stored_blueprints(monkeypatch):
    """Those of this test alone."""
    compiler = os.urandom(16).hex()
    monkeypatch.setattr("unfreeze.engine.fingerprint.of_the_compiler", lambda: compiler)
    monkeypatch.setattr("unfreeze.engine.cpu.planning._SECONDS_WORTH_STORING", 0)
