"""Quantising, and winning the accuracy back. ONNX Runtime runs the files, and its quantiser is the peer."""

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import normal, write_onnx
from tests.support.quantized_models import float_network, judged, kernels, quantized
from unfreeze import ops
from unfreeze.api.graph import data_of
from unfreeze.passes.quantized_weights import quantized_weights
from unfreeze.quantization import damping, rounding


def images(count, seed):
    """Smooth ones, as rounding can gain only where inputs are correlated."""
    return {"x": np.float32(normal(count, 3, 8, 8, seed=seed).cumsum(2).cumsum(3) / 4)}


CALIBRATION, UNSEEN = images(256, 1), images(256, 2)


@pytest.fixture
def original(tmp_path):
    return float_network(tmp_path / "float.onnx")


def error_of(path, original):
    want = judged(original, UNSEEN)
    return np.mean(np.square(judged(path, UNSEEN) - want)) / want.var()


def saved(original, *formats, **options):
    uf.quantization.quantize(uf.load(original), CALIBRATION, *formats, **options).save(
        path := original.with_name("ours.onnx")
    )
    return path


def test_eight_bits_run_on_integer_kernels(original):
    ours = saved(original, epochs=0)
    assert not kernels(ours).keys() & {"Conv", "Gemm", "MatMul", "FusedConv", "FusedGemm"}
    assert error_of(ours, original) < error_of(quantized(original, "qdq by channel", CALIBRATION), original)


def test_four_bits_lose_less_than_with_the_peer(original):
    from onnxruntime.quantization import QuantType

    peer = error_of(quantized(original, "qdq by channel", CALIBRATION, weight_type=QuantType.QInt4), original)
    assert error_of(path := saved(original, "int4", epochs=2), original) < 0.5 * peer
    assert (
        sum(
            item.data_type == onnx.TensorProto.INT4 and len(item.dims) > 1 for item in onnx.load(path).graph.initializer
        )
        == 3
    )


def test_blocks_become_matmul_n_bits_and_a_skipped_layer_stays_as_it_was(original):
    ours = saved(original, "int4", None, skip="conv", block_size=16, epochs=1)
    assert kernels(ours)["MatMulNBits"]
    assert np.array_equal(uf.load(ours)["w1"].value, uf.load(original)["w1"].value)
    assert error_of(ours, original) < 0.01


def test_an_old_opset_is_raised_to_one_with_scales_by_channel(tmp_path):
    text = '<ir_version: 6, opset_import: ["" : 11]> net (float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }'
    graph = uf.load(write_onnx(tmp_path / "old.onnx", text, w=normal(8, 4)))
    uf.quantization.quantize(graph, {"x": normal(40, 8)}, epochs=0).save(tmp_path / "q.onnx")
    assert {node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node} == {
        "QuantizeLinear",
        "DequantizeLinear",
        "MatMul",
    }


def test_norms_and_offsets_fold_into_a_channels_last_convolution(tmp_path):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 8, 8, 3))
    kernel = ops.transpose(graph.constant("kernel", normal(3, 3, 3, 4)), (3, 2, 0, 1))
    y = ops.transpose(ops.conv(ops.transpose(x, (0, 3, 1, 2)), kernel), (0, 2, 3, 1)) + graph.constant(
        "bias", normal(4)
    )
    statistics = [graph.constant(name, np.abs(normal(4, seed=seed)) + 0.5) for seed, name in enumerate("sbmv")]
    ops.mean(ops.relu(ops.batch_norm(y, *statistics, axis=-1)), (1, 2)).rename("y")
    want = graph.run(feeds := {"x": normal(64, 8, 8, 3)})["y"]
    uf.quantization.quantize(graph, feeds, epochs=0).save(tmp_path / "q.onnx")
    assert "batch_norm" not in {node.op for node in graph.nodes}
    assert kernels(tmp_path / "q.onnx")["QLinearConv"] == 1
    np.testing.assert_allclose(judged(tmp_path / "q.onnx", feeds), want, rtol=0.02, atol=0.01)


def test_a_range_spends_no_levels_on_a_feature_that_hardly_counts(tmp_path):
    text = "net (float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }"
    sizes = np.float32([8, *[1] * 7])
    original = write_onnx(tmp_path / "m.onnx", text, w=normal(8, 4) * np.float32([0.001, *[1] * 7])[:, None])
    graph = uf.quantization.quantize(uf.load(original), {"x": normal(512, 8) * sizes}, epochs=0)
    assert 3 < 127 * graph["x_scale"].value < 6  # the first feature reaches 24


def test_a_layer_in_front_of_an_op_without_a_gradient_is_calibrated():
    graph = uf.Graph()
    product = graph.placeholder("x", "float32", ("n", 6, 8)) @ graph.constant("w", normal(8, 3))
    ops.qr(product, full_matrices=True)[0].rename("y")
    graph.outputs = ["y"]
    with pytest.raises(uf.GradientError):
        graph.gradients(feeds := {"x": normal(64, 6, 8)}, "y", "x")
    uf.quantization.quantize(graph, feeds, epochs=0)
    assert 2.5 < 127 * graph["x_scale"].value < 4


@pytest.mark.parametrize(("accumulate", "pulls"), [(1, 2), (2, 1)])
def test_damping_draws_a_master_towards_its_level_and_never_off_it(accumulate, pulls, tmp_path):
    text = "net (float[n, 2] x) => (float[n, 2] y) <int4[2] q = {3, -2}> { w = DequantizeLinear(q, s) y = Mul(x, w) }"
    graph = uf.load(write_onnx(tmp_path / "m.onnx", text, s=np.float32(0.5)))
    master = graph.unfreeze(quantized=True)[0]
    master.value = [1.7, -1.1]
    callback = damping.Damping(quantized_weights(data_of(graph)), steps=32)
    trainer = uf.Trainer(ops.mean(graph["y"]), uf.optim.SGD(0.1), accumulate=accumulate)
    trainer.fit({"x": np.zeros((17, 2), "f")}, batch_size=1, callbacks=[callback])
    left = np.prod([1 - 0.16 * share for share in (0.25 * 0.85355, 0.5 * 0.5)[:pulls]])
    np.testing.assert_allclose(master.value, [1.5 + 0.2 * left, -1 - 0.1 * left], 1e-6)


def test_compensation_is_that_of_the_optimal_brain_surgeon():
    """Each rounding moves the remaining weights to the least squared error, which is solved for here outright."""
    x = normal(500, 70, dtype=np.float64) @ normal(70, 70, dtype=np.float64)
    moments, wanted = x.T @ x, normal(1, 2, 70)
    limits = np.float32(-8), np.float32(7)
    got = np.clip(np.rint(rounding._compensated(wanted, np.float32(0.5), limits, moments[None]) / 0.5), *limits) * 0.5
    damped = moments + 0.01 * np.trace(moments) / 70 * np.eye(70)
    order, want = np.argsort(-np.diag(moments)), np.zeros((2, 70))
    for count, place in enumerate(order):
        done, free = order[:count], order[count:]
        shift = np.linalg.solve(damped[np.ix_(free, free)], damped[np.ix_(free, done)] @ (wanted[0] - want)[:, done].T)
        want[:, place] = np.clip(np.rint((wanted[0, :, place] + shift[0]) / 0.5), -8, 7) * 0.5
    np.testing.assert_array_equal(got[0], want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "expected weights to be 'int8' or 'int4'"),
        ({"skip": "nothing*"}, r"'nothing\*' matches no layer; the layers include 'conv'"),
        ({"skip": "*"}, "no float dense layer"),
        ({"data": {"x": np.zeros((4, 5), "f")}}, "expected shape"),
    ],
)
def test_a_refusal_leaves_the_graph_alone(options, message, original):
    graph = uf.load(original)
    before = graph.summary()
    with pytest.raises(uf.UnfreezeError, match=message):
        uf.quantization.quantize(graph, **{"data": CALIBRATION} | options)
    assert graph.summary() == before


@pytest.mark.parametrize("form", ["qdq", "operators", "dynamic"])
def test_compare_ranks_a_layer_with_an_outlier_first(form, original):
    graph = uf.load(original)
    weight = np.array(graph["w3"].value)
    weight[0, 0], bias = 40, np.array(graph["b2"].value)
    bias[0] = -1000  # so that the outlier never fires, and only coarsens its layer
    graph["w3"].value, graph["b2"].value = weight, bias
    graph.save(original)
    damaged = uf.load(quantized(original, form, CALIBRATION))
    for pair in ((graph, damaged), (damaged, graph)):
        worst, *others = uf.analysis.compare(*pair, UNSEEN).layers
        assert (worst.layer, worst.weight) == ("head", "w3")
        assert worst.output_error > 20 * others[0].output_error > 0
