"""Reading part of a file."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import unfreeze as uf
from tests.formats.tensorflow import tensorflow_text as text
from unfreeze.cli.convert import command
from unfreeze.core.registry import USER_OPS


@pytest.fixture(params=["onnx", "pbtxt"])
def path(request, tmp_path):
    """y = -unknown(relu(x))"""
    path = tmp_path / f"model.{request.param}"
    if request.param == "onnx":
        onnx.save(
            onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
            net (float[2] x) => (float[2] y) { a = Relu(x) b = own.Unknown(a) y = Neg(b) }"""),
            path,
        )
    else:
        nodes = text.node("a", "Relu", "x"), text.node("b", "Unknown", "a"), text.node("y", "Neg", "b")
        path.write_text(text.graph_text(text.placeholder("x", text.FLOAT, 2), *nodes))
    return path


def test_ops_outside_the_cut_need_no_support(path):
    with pytest.raises(uf.UnsupportedOpError, match="inputs=, outputs="):
        uf.load(path)
    assert uf.load(path, outputs="a").run({"x": [-1, 2]})["a"].tolist() == [0, 2]
    with pytest.warns(UserWarning, match="taken for float32"):
        assert uf.load(path, inputs=["b"]).run({"b": [3]})["y"].tolist() == [-3]
    (b,) = uf.load(path, inputs={"b": ("int32", (3,))}).inputs
    assert (b.name, b.dtype, b.shape) == ("b", "int32", (3,))
    assert uf.analysis.inspect(path, outputs=["a"]).ops == {"relu": 1}


def test_convert_cuts_first(path, tmp_path):
    result = CliRunner().invoke(command, [str(path), str(tmp_path / "part.onnx"), "--input-type", "b=int32:3"])
    assert result.exit_code == 0, result.exception
    assert uf.load(tmp_path / "part.onnx").run({"b": [1, 2, 3]})["y"].tolist() == [-1, -2, -3]


def test_an_unsupported_op_that_nothing_reads_is_left_out():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        net (float[2] x) => (float[2] y) { b = own.Unknown(x) y = Neg(x) }""")
    assert uf.onnx.from_model(model).run({"x": [1, 2]})["y"].tolist() == [-1, -2]


@pytest.mark.parametrize("suffix", ["onnx", "ufz", "fb"])
def test_a_cut_input_has_the_type_that_the_part_before_it_gives(suffix, tmp_path):
    graph = uf.Graph()
    a = uf.ops.relu(graph.placeholder("x", "float64", (2,))).rename("a")
    uf.ops.exp((a * graph.parameter("w", np.float64([2, 3]))).rename("b")).rename("y")
    graph.save(path := tmp_path / f"model.{suffix}")
    part = uf.load(path, inputs="a", outputs="b")
    assert [(item.name, item.dtype, item.shape) for item in part.inputs] == [("a", "float64", (2,))]
    assert part.run({"a": [-1, 2]})["b"].tolist() == [-2, 6]
    with pytest.raises(uf.UnfreezeError, match="absent"):
        uf.load(path, outputs="absent")


def test_a_ufz_file_is_cut_before_its_own_ops_are_looked_up(tmp_path):
    @uf.op
    def doubled_for_cutting(x):
        return x * 2

    graph = uf.Graph()
    (-doubled_for_cutting(graph.placeholder("x", "float32", (2,))).rename("b")).rename("y")
    graph.save(path := tmp_path / "model.ufz")
    del USER_OPS["doubled_for_cutting"]
    assert uf.load(path, inputs={"b": ("float32", (2,))}).run({"b": [1, 2]})["y"].tolist() == [-1, -2]
