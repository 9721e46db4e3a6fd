"""Lets one test run on the emulator, and under `-m gpu` on a real GPU."""

import shutil
import sys

import pytest

import unfreeze as uf
from tests.engine.cuda.emulator import emulated, libraries
from unfreeze.engine.choice import checked_device


def _emulator():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    return emulated()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "emulated":
        with _emulator() as stand_in:
            yield stand_in
        return
    try:
        checked_device("cuda")
    except (uf.EngineError, uf.MissingExtraError) as error:
        asked_for = "gpu" in request.config.option.markexpr
        (pytest.fail if asked_for else pytest.skip)(str(error))
    yield pytest.importorskip("cupy")


@pytest.fixture
def machine():
    """The emulator alone, for tests that set or count what a real GPU does not show."""
    with _emulator():
        libraries.machine.counts.clear()
        yield libraries.machine
