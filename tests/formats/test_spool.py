"""A large ONNX file's weights are copied to a temporary file. Here every file counts as large."""

import errno
import io
import tempfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches
from unfreeze.core import mapped
from unfreeze.formats import spool

RANDOM = np.random.default_rng(0)
FIRST, SECOND = (RANDOM.standard_normal(shape, np.float32) / 16 for shape in ((301, 257), (257, 303)))
X = RANDOM.standard_normal((3, 301), np.float32)
WANTED = np.float32(np.float64(X) @ FIRST @ SECOND)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "SMALLEST_FILE", 0)
    nodes = [helper.make_node("MatMul", ["x", "first"], ["h"]), helper.make_node("MatMul", ["h", "second"], ["y"])]
    ends = [[helper.make_tensor_value_info(name, 1, ("n", width))] for name, width in (("x", 301), ("y", 303))]
    weights = [numpy_helper.from_array(FIRST, "first"), numpy_helper.from_array(SECOND, "second")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "two", *ends, weights)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def spooled(graph):
    return [name for name in ("first", "second") if mapped.files_behind([graph[name].value])]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_graph_outlives_a_file_that_is_overwritten_in_place(path, engine):
    graph = uf.load(path)
    assert spooled(graph) == ["first", "second"]
    path.write_bytes(b"gone")
    assert_matches(graph.run({"x": X}, engine=engine)["y"], WANTED)
    graph.save(path)
    assert np.array_equal(uf.load(path)["second"].value, SECOND)


def test_weights_that_find_no_room_on_disk_stay_in_memory(path, tmp_path, monkeypatch):
    class SmallDisk(io.FileIO):
        def write(self, content):
            if self.tell() > FIRST.nbytes:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda buffering: SmallDisk(tmp_path / "spool", "w+"))
    graph = uf.load(path)
    assert spooled(graph) == ["first"]
    assert_matches(graph.run({"x": X})["y"], WANTED)


def test_a_file_cut_off_inside_a_weight_is_refused(path):
    path.write_bytes(path.read_bytes()[: FIRST.nbytes + 1000])
    with pytest.raises(uf.ModelFileError, match="expected an ONNX model"):
        uf.load(path)
