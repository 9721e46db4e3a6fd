"""Reading GraphDefs: tensors, names, weights and refusals."""

import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_allclose, assert_array_equal

import unfreeze as uf
from tests.formats.tensorflow.tensorflow_text import (
    FLOAT,
    INT,
    Raw,
    const,
    func,
    function,
    graph_text,
    load,
    node,
    placeholder,
    shape,
    stored,
)
from unfreeze.formats.tensorflow import schemas

LAYER = (
    placeholder("x", FLOAT, None, 2),
    const("dense/kernel", [[1.0, 2.0], [3.0, 4.0]]),
    const("half", 0.5),
    node("dense/kernel/read", "Identity", "dense/kernel"),
    node("dense/product", "MatMul", "x:0", "dense/kernel/read"),
    node("y", "Mul", "dense/product", "half"),
)


def binary(*parts):
    return text_format.Parse(graph_text(*parts), schemas.Graph()).SerializeToString()


def test_a_binary_graph_is_told_by_its_content_and_needs_no_tensorflow(tmp_path):
    (tmp_path / "model.onnx").write_bytes(binary(*LAYER))
    assert_array_equal(uf.load(tmp_path / "model.onnx").run({"x": [[2, 0]]})["y"], [[1, 2]])
    code = "import sys, unfreeze; unfreeze.load(sys.argv[1]); assert not {'tensorflow', 'onnx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], check=True)


def test_both_spellings_name_one_tensor_and_results_keep_the_callers(tmp_path):
    graph = load(tmp_path, *LAYER)
    assert graph["y"] is graph["y:0"]
    assert "y:0" in graph
    assert "y:1" not in graph
    assert list(graph.run({"x:0": [[1, 1]]}, ["y:0", "dense/product"])) == ["y:0", "dense/product"]
    assert list(graph.gradients({"x": [[1, 1]]}, "y:0", "dense/kernel:0")) == ["dense/kernel:0"]
    assert (graph.inputs, graph.outputs) == ([graph["x"]], [graph["y"]])


def test_weights_are_found_and_trained(tmp_path):
    graph = load(tmp_path, *LAYER)
    assert graph.unfreeze() == graph.unfreeze("dense.*") == graph.unfreeze("dense/kernel:0") == [graph["dense/kernel"]]
    uf.Trainer(uf.ops.sum(graph["y"]), uf.optim.SGD(1.0)).step({"x": [[2, 0]]})
    assert_array_equal(graph["dense/kernel"].value, [[0, 1], [3, 4]])


@pytest.mark.parametrize("negates", [False, True])
def test_the_statistics_of_a_spelled_out_batch_norm_are_not_weights(tmp_path, negates):
    shifted = (
        [node("minus", "Neg", "mean"), node("shift", "Mul", "minus", "scale"), node("bias", "Add", "shift", "beta")]
        if negates
        else [node("shift", "Mul", "mean", "scale"), node("bias", "Sub", "beta", "shift")]
    )
    graph = load(
        tmp_path,
        placeholder("x", FLOAT, None, 2),
        *(const(name, [2.0, 3.0]) for name in ("mean", "variance", "gamma", "beta")),
        const("epsilon", 0.001),
        node("floored", "Add", "variance", "epsilon"),
        node("inverse", "Rsqrt", "floored"),
        node("scale", "Mul", "inverse", "gamma"),
        *shifted,
        node("scaled", "Mul", "x", "scale"),
        node("y", "Add", "scaled", "bias"),
    )
    assert [weight.name for weight in graph.unfreeze()] == ["gamma", "beta"]


@pytest.mark.parametrize(
    ("type", "content", "dtype", "want"),
    [
        ("DT_FLOAT", "float_val: [1, 2]", "float32", [1, 2, 2]),
        ("DT_DOUBLE", "", "float64", [0, 0, 0]),
        ("DT_HALF", "half_val: [15360, 49152]", "float16", [1, -2, -2]),
        ("DT_BFLOAT16", "half_val: 16256", "bfloat16", [1, 1, 1]),
        ("DT_INT8", "int_val: [-1, 2, 3]", "int8", [-1, 2, 3]),
        ("DT_UINT64", "uint64_val: 18446744073709551615", "uint64", [2**64 - 1] * 3),
        ("DT_COMPLEX64", "scomplex_val: [1, 2, 3, 4]", "complex64", [1 + 2j, 3 + 4j, 3 + 4j]),
        ("DT_BOOL", "bool_val: [true, false]", "bool", [True, False, False]),
        ("DT_INT16", r'tensor_content: "\001\000\000\001\377\377"', "int16", [1, 256, -1]),
        ("DT_STRING", r'string_val: ["é", "\377"]', "object", ["é", b"\xff", b"\xff"]),
        ("DT_STRING", r'tensor_content: "\001\000\002abc"', "object", ["a", "", "bc"]),
    ],
)
def test_each_encoding_of_a_tensor(tmp_path, type, content, dtype, want):
    value = load(tmp_path, stored("c", type, [3], content))["c"].value
    assert (value.dtype.name, value.tolist()) == (dtype, want)


def test_a_slice_that_masks_one_axis_and_drops_the_other(tmp_path):
    bounds = const("begin", [0, 0]), const("end", [0, 1]), const("strides", [1, 1])
    masks = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
    cut = node("y", "StridedSlice", "x", "begin", "end", "strides", **masks)
    got = load(tmp_path, const("x", [[1, 2, 3]]), *bounds, cut).run()["y"]
    assert (got.tolist(), got.dtype) == ([1], np.int32)


def test_a_node_waits_for_a_fed_axis_and_an_undeclared_rank(tmp_path):
    graph = load(
        tmp_path,
        node("x", "Placeholder", dtype=FLOAT),
        placeholder("axis", INT),
        node("y", "Sum", "x", "axis", T=FLOAT),
        node("best", "ArgMax", "x", "axis", T=FLOAT),
    )
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert (graph["y"].dtype, graph["best"].dtype) == (np.float32, np.int64)
    for axis in (0, 1):
        got = graph.run({"x": x, "axis": axis})
        assert_array_equal(got["y"], x.sum(axis))
        assert_array_equal(got["best"], x.argmax(axis))
    assert_array_equal(graph.gradients({"x": x, "axis": 0}, "y", "x", [[1, 2, 3]])["x"], [[1, 2, 3]] * 2)


def test_a_default_may_be_replaced_by_a_feed_of_another_size(tmp_path):
    default = const("c", [[1.0, 2.0]]), node("x", "PlaceholderWithDefault", "c", shape=shape(None, 2))
    graph = load(tmp_path, *default, node("y", "Add", "x", "x"))
    assert_array_equal(graph.run()["y"], [[2, 4]])
    assert_array_equal(graph.run({"x": np.ones((3, 2))})["y"], np.full((3, 2), 2))


def test_an_old_placeholder_with_an_empty_shape_takes_any(tmp_path):
    (tmp_path / "old.pbtxt").write_text("# no version\n" + placeholder("x", FLOAT))
    assert uf.load(tmp_path / "old.pbtxt")["x"].shape is None
    assert load(tmp_path, placeholder("x", FLOAT))["x"].shape == ()


def test_a_function_names_an_output_by_its_argument(tmp_path):
    body = const("k", 1), node("top", "TopKV2", "x", "k:output:0")
    call = node("y", "PartitionedCall", "x", f=func("f"))
    graph = load(tmp_path, const("x", [3.0, 7.0]), call, function("f", ["x"], ["top:indices:0", "top:values:0"], *body))
    assert graph.run() == {"y": [1], "y:1": [7]}


def test_savers_and_the_leftovers_of_freezing_are_left_out(tmp_path):
    saver = node("save", "SaveV2", "dense/kernel"), node("saved", "Identity", "half", "^save")
    graph = load(
        tmp_path, *LAYER, *saver, node("unused_control_flow_input", "Placeholder", dtype=Raw("type: DT_VARIANT"))
    )
    assert (graph.inputs, graph.outputs) == ([graph["x"]], [graph["y"]])


def test_all_unsupported_ops_are_listed_at_once(tmp_path):
    with pytest.raises(uf.UnsupportedOpError, match=r"Hum node 'a' and 1 more\s+Whistle node 'w'") as caught:
        load(
            tmp_path,
            *(node(name, "Hum") for name in "ab"),
            node("c", "PartitionedCall", f=func("called")),
            function("called", [], ["w:y:0"], node("w", "Whistle")),
            function("never_called", [], ["s:y:0"], node("s", "Sing")),
        )
    assert caught.value.ops == ("Hum", "Whistle")


def test_an_attribute_that_no_rule_reads_is_refused(tmp_path):
    assert load(tmp_path, const("x", 1), node("y", "Add", "x", "x", T=INT, _note="hi")).run()["y"] == 2
    with pytest.raises(uf.UnsupportedOpError, match=r"Add node 'y'.*saturate"):
        load(tmp_path, const("x", 1), node("y", "Add", "x", "x", saturate=True))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Neg", "nowhere")], "'nowhere', which 'y' reads"),
        ([node("y", "Neg", "x:3")], "an output 3"),
        ([node("y", "Snapshot", "x", "x")], "Snapshot node 'y': expected another number of inputs"),
        ([const("x", 2)], "a name of its own"),
        ([stored("c", "DT_FLOAT", [2], 'tensor_content: "abc"')], "Const node 'c': expected 8 bytes"),
        ([node("y", "PartitionedCall", f=func("f"))], "define the function 'f'"),
        (["node { name: "], "damaged or cut-off"),
    ],
)
def test_a_broken_graph_is_explained(tmp_path, nodes, message):
    with pytest.raises(uf.ModelFileError, match=message):
        load(tmp_path, const("x", 1), *nodes)


def test_a_cut_off_binary_file_is_explained(tmp_path):
    (tmp_path / "graph.pb").write_bytes(binary(*LAYER)[:70])
    with pytest.raises(uf.ModelFileError, match="damaged or cut-off"):
        uf.load(tmp_path / "graph.pb")


def test_a_graph_survives_conversion(tmp_path):
    for name in ("model.onnx", "model.ufz"):
        load(tmp_path, *LAYER).save(tmp_path / name)
        assert_allclose(uf.load(tmp_path / name).run({"x": [[2, 0]]}, "y:0")["y:0"], [[1, 2]])


def test_outputs_of_a_function_used_as_an_op_are_told_apart_by_name(tmp_path):
    graph = load(
        tmp_path,
        function("both", ["a"], ["a", "minus:y:0"], node("minus", "Neg", "a")),
        function("second", ["b"], ["inner:out1:0"], node("inner", "both", "b")),
        const("x", [1.0, 2.0]),
        node("y", "second", "x"),
    )
    assert_array_equal(graph.run({}, "y")["y"], [-1, -2])
