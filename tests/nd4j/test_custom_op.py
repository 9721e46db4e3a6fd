"""What a DynamicCustomOp can do, whatever its op."""

import copy

import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import assert_matches, normal
from unfreeze.core.op import Primitive
from unfreeze.nd4j import DynamicCustomOp, describe


def test_types_come_without_running(monkeypatch):
    call = DynamicCustomOp("reduce_sum", [normal(2, 3, 4)], i_args=[1], b_args=[True])
    monkeypatch.setattr(Primitive, "evaluate", lambda *args: pytest.fail("it ran"))
    assert (call.output_shapes(), call.output_dtypes()) == ([(2, 1, 4)], [np.float32])


def test_a_call_can_be_rebound_and_copied():
    call = DynamicCustomOp("reduce_max", [normal(2, 3)], i_args=[0])
    twin = copy.copy(call)
    call.inputs[0], call.i_args[0] = normal(4, 5), 1
    assert_matches(*call.execute(), normal(4, 5).max(1))
    assert_matches(*twin.execute(), normal(2, 3).max(0))


def test_results_go_into_given_outputs_or_in_place():
    x, y, wide = normal(2, 3), normal(3), np.zeros((2, 6), np.float32)
    DynamicCustomOp("add", [x, y], [wide[:, ::2]]).execute()
    assert_matches(wide[:, ::2], x + y)
    assert DynamicCustomOp("subtract", [x, x[0]], in_place=True).execute()[0] is x
    assert_matches(x, normal(2, 3) - normal(2, 3)[0])


def test_on_variables_only_execute_adds_nodes():
    graph = uf.Graph()
    call = DynamicCustomOp("mmul", [graph.placeholder("x", "float32", ("n", 3)), normal(3, 2)])
    assert (call.output_shapes(), len(graph.variables)) == ([("n", 2)], 1)
    (y,) = call.execute()
    assert_matches(graph.run({"x": normal(4, 3)})[y.name], normal(4, 3) @ normal(3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "crosss"}, "did you mean.*'cross'"),
        ({"name": "cross", "inputs": [normal(3)]}, r"cross: expected the inputs \(a, b\), got 1"),
        ({"name": "cross", "inputs": [normal(4), normal(4)]}, "last size"),
        ({"name": "maxpool2d", "inputs": [normal(1, 1, 3, 3)]}, "maxpool2d: expected i_args"),
        ({"name": "reduce_sum", "inputs": [normal(3)], "i_args": [0.5]}, "i_args to be integers"),
        ({"name": "crelu", "inputs": [normal(3)], "outputs": [normal(3)]}, r"output 0 .* float32 \(6,\)"),
        ({"name": "crelu", "inputs": [normal(3)], "outputs": [np.zeros(6)]}, "got float64"),
        ({"name": "crelu", "inputs": [normal(3)], "in_place": True}, "output 0"),
    ],
)
def test_validation_names_the_fault(arguments, message):
    with pytest.raises(uf.OpError, match=message):
        DynamicCustomOp(**arguments).validate()


def test_descriptions():
    cross, zeros = describe("cross"), describe("ZEROS_LIKE")
    assert (cross.op_hash, cross.op_num, cross.num_inputs, cross.num_outputs) == (
        2562031115711713790,
        -1149332994,
        2,
        1,
    )
    assert (zeros.name, zeros.op_hash, zeros.d_args) == ("zeros_as", -8627353167003538695, ("dtype",))
    assert (describe("abs").op_type, describe("abs").op_num) == (1, 0)


@pytest.mark.parametrize(
    ("name", "tensorflow", "onnx"),
    [
        ("cross", ["Cross"], []),
        ("multiply", ["Mul"], ["Mul"]),
        ("greater_equal", ["GreaterEqual"], ["GreaterOrEqual"]),
        ("matmul", ["BatchMatMul", "BatchMatMulV2", "MatMul"], ["Gemm", "MatMul"]),
        ("batchnorm", ["FusedBatchNorm"], ["BatchNormalization"]),
        ("rgb_to_hsv", ["RGBToHSV"], []),
        ("maxpool2d", ["MaxPool", "MaxPoolV2"], ["MaxPool"]),
    ],
)
def test_foreign_names_are_those_of_nd4j(name, tensorflow, onnx):
    assert (list(describe(name).tensorflow_names), list(describe(name).onnx_names)) == (tensorflow, onnx)


def test_a_draw_on_variables_moves_on_with_each_run_even_in_a_graph_of_literals():
    graph = uf.Graph()
    graph.outputs = [(graph.constant("spare", [1]) + np.array([8])).node.inputs[1]]
    graph.prune()
    (draw,) = uf.nd4j.DynamicCustomOp("random_normal", graph.outputs).execute()
    first, second = (graph.run({}, draw)[draw.name] for _ in range(2))
    assert not np.array_equal(first, second)
