"""LoRA, training mode and master weights, against formulas in NumPy."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import unfreeze as uf
from tests.passes.test_heads import load, normal
from tests.support.helpers import ENGINES
from unfreeze import ops, tuning
from unfreeze.ops.nn.tuning import running_statistic
from unfreeze.train.replica import Replica, Task


def trainer_of(graph, optimizer=None, output="y", **options):
    y = graph[output]
    loss = uf.losses.mse_loss(y, graph.placeholder("target", y.dtype, y.shape)).rename("loss")
    return uf.Trainer(loss, optimizer or uf.optim.SGD(0.1), **options)


def saved(graph, path, outputs=("y",)):
    graph.save(path, outputs)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    return model, {item.name: onnx.numpy_helper.to_array(item) for item in model.graph.initializer}


def assert_same_weights(graph, other):
    for item in graph.variables:
        if item.kind == "parameter":
            np.testing.assert_array_equal(item.value, other[item.name].value)


TIED = """(int64[n] ids) => (float[n, 7] y) {
    e = Gather(table, ids) g = Gemm<transB = 1>(e, w, b) h = Tanh(g)
    turned = Transpose(table) y = MatMul(h, turned) }"""


def tied(tmp_path):
    weights = {"table": normal(7, 4), "w": normal(4, 4), "b": normal(4)}
    return load(tmp_path, TIED, **weights), weights, {"ids": np.array([1, 5, 1, 0, 6]), "target": normal(5, 7)}


@pytest.mark.parametrize("engine", ENGINES)
def test_lora_follows_the_chain_rule(tmp_path, engine):
    graph, weights, batch = tied(tmp_path)
    adapters = tuning.add_lora(graph, "*", rank=2, alpha=6)
    assert [item.shape for item in adapters] == [(2, 4), (7, 2), (2, 4), (4, 2)]
    assert not graph["w.lora_B"].value.any()
    for item in adapters:
        item.value = normal(*item.shape) / 3
    before = {item.name: item.value for item in adapters}
    table, w = (weights[name] + 3 * before[f"{name}.lora_B"] @ before[f"{name}.lora_A"] for name in ("table", "w"))
    hidden = np.tanh(table[batch["ids"]] @ w.T + weights["b"])
    y = hidden @ table.T
    np.testing.assert_allclose(graph.run({"ids": batch["ids"]}, engine=engine)["y"], y, rtol=1e-4, atol=1e-5)

    trainer = trainer_of(graph, engine=engine)
    trainer.step(batch)
    dy = 2 * (y - batch["target"]) / y.size
    inner = dy @ table * (1 - hidden**2)
    gradients = {"w": inner.T @ table[batch["ids"]], "table": dy.T @ hidden}
    np.add.at(gradients["table"], batch["ids"], inner @ w)
    for name, gradient in gradients.items():
        a, b = before[f"{name}.lora_A"], before[f"{name}.lora_B"]
        np.testing.assert_allclose(graph[f"{name}.lora_A"].value, a - 0.3 * b.T @ gradient, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(graph[f"{name}.lora_B"].value, b - 0.3 * gradient @ a.T, rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(graph[name].value, weights[name])
    assert list(trainer._session.config.state) == adapters
    nodes = trainer._session.prepare(batch)[0].runner.program.nodes
    assert {node.op.name for node in nodes if node.outputs[0].shape in ((7, 4), (4, 7), (4, 4))} <= {
        "transpose",
        "moveaxis",
    }


def test_a_samediff_file_says_that_it_cannot_go_on_training_adapters(tmp_path):
    graph, _, batch = tied(tmp_path)
    tuning.add_lora(graph, "w", rank=2)
    trainer_of(graph).step(batch)
    with pytest.warns(UserWarning, match="without a training config.*LoRA"):
        graph.save(tmp_path / "out.fb")


def test_a_samediff_file_keeps_the_training_config_beside_marks_for_training_mode(tmp_path):
    graph, x = uf.Graph(), normal(5, 3)
    scale, bias = graph.parameter("scale", normal(3)), graph.parameter("bias", normal(3))
    statistics = (running_statistic(graph.constant(name, np.ones(3, "float32"))) for name in ("mean", "variance"))
    uf.ops.batch_norm(graph.placeholder("x", "float32", x.shape), scale, bias, *statistics).rename("y")
    trainer, batch = trainer_of(graph, uf.optim.Adam(0.1, variant="samediff")), {"x": x, "target": normal(5, 3)}
    trainer.step(batch)
    graph.save(tmp_path / "out.fb")
    resumed = uf.load(tmp_path / "out.fb")
    for learner in (trainer, uf.Trainer.from_config(resumed)):
        learner.step(batch)
    np.testing.assert_allclose(resumed["scale"].value, scale.value, rtol=1e-5)


def test_lora_is_merged_on_saving_and_kept_in_checkpoints(tmp_path):
    graph, weights, batch = tied(tmp_path)
    tuning.add_lora(graph, "w", "table", rank=2)
    trainer = trainer_of(graph, uf.optim.Adam(0.05))
    trainer.step(batch)
    graph.save(tmp_path / "a.ufz")
    resumed = uf.load(tmp_path / "a.ufz")
    for source, learner in [(graph, trainer), (resumed, uf.Trainer.from_config(resumed))]:
        model, stored = saved(source, tmp_path / "out.onnx")
        assert list(model.graph.node) == list(onnx.load(tmp_path / "in.onnx").graph.node)
        assert stored.keys() == weights.keys()
        merged = weights["w"] + source["w.lora_B"].value @ source["w.lora_A"].value
        np.testing.assert_allclose(stored["w"], merged, rtol=1e-6)
        learner.step(batch)
    assert_same_weights(graph, resumed)

    expected = graph.run(batch)["y"]
    graph.save(tmp_path / "out.fb", ["y"])
    assert tuning.merge_lora(graph) == [graph["table"], graph["w"]]
    for merged in (graph, uf.load(tmp_path / "out.fb")):
        assert not merged.parameters
        np.testing.assert_allclose(merged.run({"ids": batch["ids"]}, "y")["y"], expected, rtol=1e-4, atol=1e-5)


def test_lora_on_a_weight_to_the_left_and_refusals():
    graph, w, x = uf.Graph(), normal(3, 4), normal(4, 5)
    (graph.parameter("w", w) @ graph.placeholder("x", "float32", (4, "n")) + graph.constant("b", normal(3, 1))).rename(
        "y"
    )
    for message, patterns, options in [("matmul reads", ["b"], {}), ("none", ["q*"], {}), ("rank", ["w"], {"rank": 0})]:
        with pytest.raises(uf.GraphError, match=message):
            tuning.add_lora(graph, *patterns, **options)
    a, b = tuning.add_lora(graph, "w", rank=2)
    b.value = normal(3, 2)
    assert list(graph.parameters.values()) == [a, b]
    np.testing.assert_allclose(graph.run({"x": x})["y"], (w + b.value @ a.value) @ x + graph["b"].value, atol=1e-5)
    with pytest.raises(uf.GraphError, match="already"):
        tuning.add_lora(graph, "*")


def normalised(tmp_path, attributes="", more=""):
    weights = {"scale": normal(3), "bias": normal(3), "mean": normal(3), "var": normal(3) ** 2 + 1}
    node = f"y{more} = BatchNormalization{attributes}(x, scale, bias, mean, var)"
    text = f"(float[n, 3, 2] x) => (float[n, 3, 2] y) {{ {node} }}"
    graph = load(tmp_path, text, **weights)
    graph.unfreeze()
    return graph, weights, {"x": normal(4, 3, 2) * 2 + 1, "target": normal(4, 3, 2)}


def batch_norm(x, scale, bias, mean, var):
    return (x - mean[:, None]) / np.sqrt(var[:, None] + 1e-5) * scale[:, None] + bias[:, None]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("attributes", "more"), [("<momentum = 0.8>", ""), ("<momentum = 0.8, training_mode = 1>", ", m, v")]
)
def test_batch_norm_in_training_mode(tmp_path, engine, attributes, more):
    graph, weights, batch = normalised(tmp_path, attributes, more)
    trainer, x = trainer_of(graph, engine=engine, training_mode="batch_norm"), batch["x"]
    y = batch_norm(x, weights["scale"], weights["bias"], x.mean((0, 2)), x.var((0, 2)))
    assert trainer.step(batch) == pytest.approx(np.mean((y - batch["target"]) ** 2), rel=1e-5)
    assert (list(graph.parameters), trainer.untrained) == (["scale", "bias"], [])
    mean, var = 0.8 * weights["mean"] + 0.2 * x.mean((0, 2)), 0.8 * weights["var"] + 0.2 * x.var((0, 2), ddof=1)

    with pytest.raises(uf.TrainingError, match="no update"):
        trainer.step(batch | {"target": batch["target"] * np.inf})
    uf.Trainer(graph["loss"], uf.optim.SGD(0.1), engine).step(batch)
    model, stored = saved(graph, tmp_path / "out.onnx")
    assert [node.op_type for node in model.graph.node] == ["BatchNormalization"]
    np.testing.assert_allclose([stored["mean"], stored["var"]], [mean, var], rtol=1e-5, atol=1e-6)
    expected = batch_norm(x, **stored)
    np.testing.assert_allclose(graph.run({"x": x}, engine=engine)["y"], expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(uf.load(tmp_path / "out.onnx").run({"x": x})["y"], expected, rtol=1e-4, atol=1e-5)


def test_statistics_that_an_exporter_shared_come_apart(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y) { twin = Identity(zeros)
        h = BatchNormalization<momentum = 0.5>(x, ones, zeros, zeros, ones)
        y = BatchNormalization(h, scale, bias, twin, ones) }"""
    ones, x = np.ones(3, np.float32), normal(6, 3) * 3 + 2
    graph = load(tmp_path, text, ones=ones, zeros=0 * ones, scale=ones, bias=0 * ones)
    graph.unfreeze("scale")
    trainer_of(graph, training_mode=True).step({"x": x, "target": x})
    hidden = (x - 0.5 * x.mean(0)) / np.sqrt(0.5 + 0.5 * x.var(0, ddof=1) + 1e-5)
    expected = hidden / np.sqrt(0.9 + 0.1 * 6 / 5) * graph["scale"].value
    model, _ = saved(graph, tmp_path / "out.onnx")
    np.testing.assert_allclose(ReferenceEvaluator(model).run(["y"], {"x": x})[0], expected, rtol=1e-4)


def test_a_single_value_for_each_channel_uses_the_running_statistics():
    graph = uf.Graph()
    vectors = [graph.parameter(name, np.float32([value])) for name, value in zip("sbmv", (2, 0, 1, 4), strict=True)]
    ops.batch_norm(graph.placeholder("x", "float32", ("n", 1)), *vectors, epsilon=0).rename("y")
    assert trainer_of(graph, training_mode=True).step({"x": [[4.0]], "target": [[0.0]]}) == 9
    assert (graph["m"].value, graph["v"].value) == (1, 4)


def dropping(tmp_path, source):
    if source != "nothing":
        text = "(float[n, 500] x) => (float[n, 500] y) { h = Add(x, w) y, mask = Dropout(h, ratio, on) }"
        stored = {"w": np.zeros(500, np.float32), "ratio": np.array(0.2, np.float32), "on": np.array(source != "file")}
        graph = load(tmp_path, text, **stored)
        graph = graph.astype("float32") if source == "file" else graph
        graph.unfreeze()
        return graph
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n", 500))
    ops.dropout(x + graph.parameter("w", np.zeros(500, np.float32)), 0.2).rename("y")
    return graph


@pytest.mark.parametrize("source", ["file", "file in training mode", "nothing"])
def test_dropout_acts_in_steps_only(tmp_path, source):
    graph, ones = dropping(tmp_path, source), np.ones((1, 500), np.float32)
    trainer, masks = uf.Trainer(ops.sum(graph["y"]), uf.optim.SGD(1.0), training_mode="dropout"), []
    for _ in range(2):
        graph["w"].value = np.zeros(500)
        loss = trainer.step({"x": ones})
        masks.append(-graph["w"].value)
        assert set(masks[-1].tolist()) == {0, 1.25}
        assert loss == masks[-1].sum() == pytest.approx(500, abs=45)
    assert 0.25 < np.mean(masks[0] != masks[1]) < 0.4
    expected = ones + graph["w"].value
    assert trainer.evaluate({"x": ones})["loss"] == expected.sum()
    model, _ = saved(graph, tmp_path / "out.onnx")
    assert [node.op_type for node in model.graph.node if node.op_type != "Constant"] == ["Add", "Dropout"]
    np.testing.assert_array_equal(ReferenceEvaluator(model).run(["y"], {"x": ones})[0], expected)


def test_modes_that_cannot_work_are_reported(tmp_path):
    graph, _, _ = normalised(tmp_path)
    with pytest.warns(UserWarning, match="changes nothing"):
        trainer_of(graph, training_mode="dropout")
    with pytest.raises(uf.TrainingError, match="training_mode"):
        uf.Trainer(graph["loss"], uf.optim.SGD(0.1), training_mode="train")


def network(tmp_path, dtype, **options):
    rng, text = (
        np.random.default_rng(0),
        """(float[n, 3] x) => (float[n, 3] y) {
        p = MatMul(x, w) h = BatchNormalization(p, scale, bias, mean, var) y = Dropout(h) }""",
    )
    weights = {name: rng.random(3, np.float32) + 1 for name in ("scale", "bias", "mean", "var")}
    graph = load(tmp_path, text, w=rng.random((3, 3), np.float32), **weights).astype(dtype)
    graph.unfreeze()
    data = {name: rng.random((12, 3)).astype(dtype) for name in ("x", "target")}
    return graph, trainer_of(graph, uf.optim.Adam(0.01), training_mode=True, **options), data


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, dtype):
    class Killer(uf.callbacks.Callback):
        def on_step(self, run, loss):
            if run.trainer.steps == 2:
                raise SystemExit

    whole, trainer, data = network(tmp_path, dtype, accumulate=2, recompute=True)
    trainer.fit(data, 3, batch_size=4)
    checkpoint = uf.callbacks.Checkpoint(tmp_path / "run.ufz", steps=1)
    with pytest.raises(SystemExit):
        network(tmp_path, dtype, accumulate=2, recompute=True)[1].fit(
            data, 3, batch_size=4, callbacks=[checkpoint, Killer()]
        )
    graph, trainer, _ = network(tmp_path, dtype, accumulate=2, recompute=True)
    trainer.fit(data, 3, batch_size=4, resume=tmp_path / "run.ufz", validation=data)
    assert_same_weights(whole, graph)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_workers_average_their_running_statistics(tmp_path, dtype):
    graph, _, data = network(tmp_path, dtype)
    replicas = [Replica(pickle.dumps(graph), "reference") for _ in range(2)]
    parts = [{name: array[rows] for name, array in data.items()} for rows in (slice(6), slice(6, 12))]
    counts = [item.count(Task(1, part, 0.5, (0, 0, 0))) for item, part in zip(replicas, parts, strict=True)]
    sums = [replicas[0].add(*column) for column in zip(*(item.learn(*counts) for item in replicas), strict=True)]
    assert all(item.update(*sums).updated for item in replicas)
    product = data["x"].astype(float) @ graph["w"].value.astype(float)
    expected = 0.9 * graph["mean"].value.astype(float) + 0.1 * product.mean(0)
    for item in replicas:
        np.testing.assert_allclose(item.state()["mean", "master" if dtype == "float16" else ""], expected, rtol=1e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_master_weights_keep_what_rounding_would_lose(tmp_path, dtype, engine):
    graph = uf.Graph()
    w, x = graph.parameter("w", np.array([1, -2], dtype)), graph.placeholder("x", dtype, (2,))
    y = (w * x * 2.0**-14).rename("y")
    # The gradient is 2**-28, which is 0 in float16, and each update is a sixteenth of the gap below 1.
    step = float(ml_dtypes.finfo(dtype).epsneg) / 16
    trainer, feeds = uf.Trainer(ops.sum(y), uf.optim.SGD(step * 2**28), engine), {x: np.full(2, 2.0**-14, dtype)}
    for _ in range(64):
        trainer.step(feeds)
    np.testing.assert_array_equal(w.value, np.array([1 - 64 * step, -2 - 64 * step], dtype))
    assert saved(graph, tmp_path / "out.onnx")[1]["w"].dtype == dtype
    w.value = [3, 4]
    trainer.step(feeds)
    np.testing.assert_array_equal(w.value, np.array([3, 4], dtype))


def test_an_exported_step_has_its_masters_and_statistics(tmp_path):
    graph, trainer, data = network(tmp_path, "float16")
    state = trainer.export(tmp_path / "step.onnx", steps=2)
    results = uf.load(tmp_path / "step.onnx").run(data | state)
    trainer.step(data)
    np.testing.assert_array_equal(results["next/var"], graph["var"].value)
    assert results["next/w/master"].dtype == np.float32
