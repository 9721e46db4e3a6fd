"""Quantised weights train through float masters, and go back into the file's own nodes. ONNX Runtime judges."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, normal, write_onnx
from tests.support.quantized_models import FORMS, IMAGES, float_network, judged, quantized, structure
from unfreeze import ops


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    from onnxruntime.quantization import QuantType

    original = float_network(tmp_path_factory.mktemp("quantized") / "float.onnx")
    found = {form: quantized(original, form) for form in FORMS}
    found["int4"] = quantized(
        float_network(original.with_name("four.onnx")), "qdq by channel", weight_type=QuantType.QInt4
    )
    return found


def halving(graph, path):
    target = 0.5 * judged(path, IMAGES)
    return ops.mean(ops.square(graph["y"] - target)), target


@pytest.mark.parametrize("form", [*FORMS, "int4"])
def test_the_loss_in_training_is_that_of_the_saved_file(form, files, tmp_path):
    graph = uf.load(files[form])
    before = graph.run(IMAGES)["y"]
    masters = graph.unfreeze(quantized=True)
    assert sum(item.value.size for item in masters) >= 4 * 27 + 4 + 40 * 36 + 40 + 40 * 5
    np.testing.assert_allclose(graph.run(IMAGES)["y"], before, atol=1e-5)
    graph.save(same := tmp_path / "same.onnx")
    assert onnx.load(same).graph.initializer == sorted_like(onnx.load(files[form]), same)

    loss, target = halving(graph, files[form])
    trainer = uf.Trainer(loss, uf.optim.Adam(3e-3))
    losses = [trainer.step(IMAGES) for _ in range(25)]
    graph.save(tuned := tmp_path / "tuned.onnx", ["y"])
    saved = np.mean((judged(tuned, IMAGES) - target) ** 2)
    assert saved < 0.3 * losses[0]
    assert saved == pytest.approx(trainer.step(IMAGES), rel=0.02)
    assert structure(tuned) == structure(files[form])


def sorted_like(model, path):
    tensors = {
        item.name: onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(item), item.name)
        for item in model.graph.initializer
    }
    return [tensors[item.name] for item in onnx.load(path).graph.initializer]


def test_an_int32_bias_keeps_the_product_of_the_trained_scales(files, tmp_path):
    graph = uf.load(files["int4"])
    assert [item.name for item in graph.unfreeze("w1_quantized", quantized=True)] == ["w1", "w1.stretch"]
    bias = graph.run({}, "b1")["b1"]
    graph["w1.stretch"].value = [0.1, -0.1, 0.2, 0]
    graph.save(tmp_path / "m.onnx")
    saved = uf.load(tmp_path / "m.onnx")
    assert (saved["w1_scale"].value != graph["w1_scale"].value).tolist() == [True, True, True, False]
    np.testing.assert_allclose(
        saved["b1_quantized_scale"].value, saved["x_scale"].value * saved["w1_scale"].value, 1e-6
    )
    np.testing.assert_allclose(saved.run({}, "b1")["b1"], bias, atol=saved["b1_quantized_scale"].value.max())
    assert graph.freeze("conv")
    assert graph.parameters == {}


@pytest.mark.parametrize("form", ["operators", "blocks"])
def test_a_checkpoint_resumes_and_still_saves_the_same_nodes(form, files, tmp_path):
    graph = uf.load(files[form])
    graph.unfreeze(quantized=True)
    trainer = uf.Trainer(halving(graph, files[form])[0], uf.optim.Adam(3e-3))
    trainer.step(IMAGES)
    graph.save(tmp_path / "run.ufz")
    resumed = uf.load(tmp_path / "run.ufz")
    other = uf.Trainer.from_config(resumed)
    assert [other.step(IMAGES) for _ in range(3)] == [trainer.step(IMAGES) for _ in range(3)]
    for item, name in ((graph, "a.onnx"), (resumed, "b.onnx")):
        item.save(tmp_path / name, ["y"])
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize("engine", ENGINES)
def test_gradients_of_masters_and_of_their_scales(engine, tmp_path):
    """Straight through for the master, and as in learned step size quantisation for the scale."""
    text = """net (int64[n] ids) => (float[n, 4] y) <int4[3, 4] table = {1, -8, 7, 0, 2, 3, -1, 5, 0, 0, 4, -4}> {
        w = DequantizeLinear<axis = 1, block_size = 2>(table, scale) y = Gather(w, ids) }"""
    scale = np.abs(normal(3, 2)) + 0.5
    graph = uf.load(write_onnx(tmp_path / "m.onnx", text, scale=scale))
    master, stretch = graph.unfreeze(quantized=True)
    master.value = master.value + np.float32([[0.1, -3, 3, 0]]) * scale.repeat(2, 1)
    ids, cotangent = np.array([2, 0, 0]), normal(3, 4)
    got = graph.gradients({"ids": ids}, "y", [master, stretch], [cotangent], engine)
    by_weight = np.zeros((3, 4), "f")
    np.add.at(by_weight, ids, cotangent)
    ratio = master.value / scale.repeat(2, 1)
    levels = np.clip(np.round(ratio), -8, 7)
    by_scale = by_weight * np.where(levels == np.round(ratio), levels - ratio, levels)
    np.testing.assert_allclose(got[master], by_weight, 1e-5)
    np.testing.assert_allclose(got[stretch], by_scale.reshape(3, 2, 2).sum(2) / 7.5, atol=1e-5)


def test_a_file_of_integers_alone_names_the_flag(files):
    with pytest.raises(uf.GraphError, match=r"no weights; .*unfreeze\(quantized=True\)"):
        uf.load(files["qdq"]).unfreeze()


def test_a_form_that_cannot_be_written_back_is_named(tmp_path):
    text = """net (float[n, 2] x) => (float[n, 2] y) <float8e4m3fn[2, 2] levels = {56, 60, 64, 68}, float s = {0.5}> {
        [decode] w = DequantizeLinear(levels, s) y = MatMul(x, w) }"""
    with pytest.raises(uf.GraphError, match="'decode' cannot be written back, as their levels are floats"):
        uf.load(write_onnx(tmp_path / "m.onnx", text)).unfreeze(quantized=True)


def test_the_float_that_a_tensor_stands_for(files):
    graph = uf.load(files["operators"])
    pooled, levels = uf.quantization.real(graph["p_quantized"]), uf.quantization.real(graph["x_quantized"])
    got = graph.run(IMAGES, [pooled, levels, "p"])
    assert np.array_equal(got[pooled], got["p"])
    assert np.abs(got[levels] - IMAGES["x"]).max() <= 0.51 * graph["x_scale"].value
    assert np.abs(graph.gradients(IMAGES, pooled, "x")["x"]).max() > 0
    assert uf.quantization.real(graph["y"]) is graph["y"]
    with pytest.raises(uf.GraphError, match="no node gives"):
        uf.quantization.real(graph.placeholder("labels", "int64", ("n",)))


@pytest.mark.parametrize(("classes", "has_masters"), [(3, False), (40, True)])
@pytest.mark.parametrize("form", [*FORMS, "int4"])
def test_a_new_head_is_quantised_like_the_old_one(form, classes, has_masters, files, tmp_path):
    graph = uf.load(files[form])
    if has_masters:
        graph.unfreeze(quantized=True)
    logits = uf.tuning.replace_head(graph, classes, quantized=None if has_masters else True)
    assert logits.shape == ("n", classes)
    assert graph.parameters["head.weight"].value.size == 40 * classes
    labels = np.arange(64) % 3
    trainer = uf.Trainer(uf.losses.cross_entropy(logits, labels), uf.optim.Adam(0.02), "reference")
    losses = [trainer.step(IMAGES) for _ in range(20)]
    graph.save(tuned := tmp_path / "tuned.onnx", ["y"])
    saved = uf.losses.cross_entropy(judged(tuned, IMAGES), labels)
    assert saved < 0.9 * losses[0]
    assert saved == pytest.approx(trainer.step(IMAGES), rel=0.05, abs=0.01)
    if form != "blocks":  # whose node names the number of outputs, and so is written anew
        assert structure(tuned)[0] == structure(files[form])[0]
    assert not [
        item
        for item in onnx.load(tuned).graph.initializer
        if item.data_type == 1 and np.prod(item.dims) == 40 * classes
    ]


@pytest.mark.parametrize("dtype", ["uint8", "uint4", "int4"])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_table_in_blocks_is_trained_and_written_back(tmp_path, dtype, has_zeros):
    random, is_packed = np.random.default_rng(0), dtype == "uint8"
    low, high = {"uint8": (0, 256), "uint4": (0, 16), "int4": (-8, 8)}[dtype]
    dtype = getattr(ml_dtypes, dtype, np.uint8)
    weights = {"table": random.integers(low, high, (6, 16 if is_packed else 32)).astype(dtype)}
    weights["scales"] = np.float32(random.uniform(0.1, 0.2, (6, 2)))
    if has_zeros:
        weights["zeros"] = np.full((6, 1), 0x87, dtype) if is_packed else np.full((6, 2), low + 8, dtype)
    call = f"com.microsoft.GatherBlockQuantized<block_size = 16>(table, ids, {', '.join(list(weights)[1:])})"
    path = write_onnx(tmp_path / "m.onnx", f"net (int64[n] ids) => (float[n, 32] y) {{ y = {call} }}", **weights)
    graph, feeds, target = uf.load(path), {"ids": np.array([4, 0, 2])}, np.float32(random.uniform(-0.5, 0.5, (3, 32)))
    graph.unfreeze(quantized=True)
    trainer = uf.Trainer(ops.mean(ops.square(graph["y"] - target)), uf.optim.Adam(0.05), "reference")
    losses = [trainer.step(feeds) for _ in range(60)]
    graph.save(saved := tmp_path / "saved.onnx", ["y"])
    assert np.mean(np.square(judged(saved, feeds) - target)) < 0.05 * losses[0]
    assert structure(saved) == structure(path)
