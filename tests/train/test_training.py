import numpy as np
import pytest

import unfreeze as uf
from tests.support.helpers import ENGINES, assert_matches, normal, run_in_onnxruntime
from tests.support.small_models import residual_network, tokens, transformer
from unfreeze import ops

engines = pytest.mark.parametrize("engine", ENGINES)


def names(variables):
    return sorted(variable.name for variable in variables)


def regression():
    graph = uf.Graph()
    x, y = graph.placeholder("x", "float64", ("n", 3)), graph.placeholder("y", "float64", ("n",))
    error = x @ graph.parameter("w", [0.5, -1, 2]) + graph.parameter("b", 0.25) - y
    return graph, ops.mean(error * error).rename("loss")


def batch(seed, size=5):
    return {"x": normal(size, 3, seed=seed, dtype=float), "y": normal(size, seed=seed, dtype=float)}


@engines
def test_every_update_sees_the_old_values_of_all_parameters(engine):
    graph, a, b = uf.Graph(), normal(9, 9), normal(9, 9, seed=1)
    first, second = graph.parameter("a", a), graph.parameter("b", b)
    loss = ops.sum(first * ops.transpose(second) + first * ops.transpose(first))
    uf.Trainer(loss, uf.optim.SGD(lr=1), engine).step({})
    assert_matches(first.value, a - b.T - 2 * a.T)
    assert_matches(second.value, b - a.T)


@engines
def test_a_failed_step_changes_nothing(engine):
    (graph, loss), (twin, twin_loss) = regression(), regression()
    trainer = uf.Trainer(loss, uf.optim.AdamW(lr=0.1), engine)
    with pytest.raises(uf.TrainingError, match=r"no update.*'w', 'b' are not finite"):
        trainer.step(batch(0) | {"y": np.full(5, np.nan)})
    trainer.step(batch(1))
    uf.Trainer(twin_loss, uf.optim.AdamW(lr=0.1), engine).step(batch(1))
    assert graph["w"].value.tolist() == twin["w"].value.tolist()


@engines
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(label, engine):
    graph = uf.Graph()
    loss = uf.losses.cross_entropy(graph.parameter("w", normal(2, 3)), graph.placeholder("labels", "int64", (2,)))
    with pytest.raises(uf.IndexRangeError, match=rf"(?s)index {label} .* 0 <= index < 3.*'labels'"):
        uf.Trainer(loss, uf.optim.SGD(lr=1), engine).step({"labels": [0, label]})
    assert_matches(graph["w"].value, normal(2, 3))


def test_a_parameter_without_a_gradient_is_reported():
    graph, loss = regression()
    graph.parameter("idle", [1.0])
    loss = loss + ops.floor(graph.parameter("rounded", 1.5)) + ops.stop_gradient(graph.parameter("stopped", 1.0))
    with pytest.warns(uf.UntrainedParameterWarning, match="'idle', 'rounded', 'stopped'"):
        trainer = uf.Trainer(loss, uf.optim.AdamW())
    trainer.step(batch(0))
    assert names(trainer.untrained) == ["idle", "rounded", "stopped"]
    assert graph["rounded"].value == 1.5
    graph.freeze()
    with pytest.raises(uf.TrainingError, match="nothing to train"):
        uf.Trainer(loss, uf.optim.AdamW())


@engines
def test_a_trainer_follows_assignments_and_refuses_freezing(engine):
    graph, loss = regression()
    trainer = uf.Trainer(loss * graph.constant("scale", 1.0), uf.optim.SGD(lr=0.1), engine)
    trainer.step(batch(0))
    graph["w"].value, graph["b"].value, graph["scale"].value = np.zeros(3), 0, 2
    assert trainer.step(batch(0)) == pytest.approx(2 * np.mean(batch(0)["y"] ** 2))
    graph.freeze("w")
    with pytest.raises(uf.TrainingError, match="'w' were frozen"):
        trainer.step(batch(0))


def test_fit_takes_arrays_or_batches():
    graph, loss = regression()
    x = normal(50, 3, dtype=float)
    trainer = uf.Trainer(loss, uf.optim.SGD(lr=0.1))
    history = trainer.fit({"x": x, "y": x @ [1, 2, 3] - 1}, epochs=30, batch_size=16)
    assert (len(history.step_losses), len(history.epoch_losses)) == (120, 30)
    assert graph["w"].value == pytest.approx([1, 2, 3], abs=1e-4)
    assert len(trainer.fit([batch(0), batch(1)], epochs=2).step_losses) == 4
    with pytest.raises(uf.TrainingError, match="iterator"):
        trainer.fit(iter([batch(0)]), epochs=2)
    with pytest.raises(uf.TrainingError, match="same number of examples"):
        trainer.fit({"x": x, "y": x[1:, 0]})


def test_patterns_reach_weights_through_node_paths(tmp_path):
    graph = uf.load(transformer(tmp_path / "a.onnx"))
    assert graph.parameters == {}
    assert names(graph.unfreeze("encoder.*")) == sorted(graph.parameters) == ["gain", "matmul_1", "matmul_2"]
    assert names(graph.unfreeze()) == ["gain", "matmul_1", "matmul_2", "position_table", "word_table"]
    assert names(graph.freeze("*_table", "/encoder/key/*")) == ["matmul_2", "position_table", "word_table"]
    with pytest.raises(uf.GraphError, match=r"'decoder\.\*' matches none.*encoder"):
        graph.freeze("gain", "decoder.*")
    assert sorted(graph.parameters) == ["gain", "matmul_1"]
    assert names(graph.unfreeze("root")) == ["root"]


def test_statistics_masks_and_exponents_are_not_weights(tmp_path):
    graph = uf.load(residual_network(tmp_path / "a.onnx"))
    logits = graph["logits"] ** graph.constant("exponents", np.full(5, 2, "f4"))
    logits = logits * graph.constant("switch", np.float32([1, 0, 1, 1, 0])) * np.float32([1, 2, 3, 4, 5])
    logits + graph.constant("mask", np.float32([0, 0, -1e9, 0, 0])) + graph.constant("one_bias", np.float32([0.3]))
    kept = ["bias", "branch_bias", "branch_weight", "head", "head_bias", "one_bias", "scale", "stem_weight"]
    assert names(graph.unfreeze()) == kept


def test_a_file_is_fine_tuned_alike_by_both_engines_and_saved(tmp_path):
    feeds, losses = tokens(6, 11) | {"labels": np.arange(6) % 3}, {}
    for engine in ENGINES:
        graph = uf.load(transformer(tmp_path / "a.onnx"))
        graph.unfreeze()
        logits = (ops.mean(graph["hidden"], axis=1) @ graph.parameter("head", 0.1 * normal(32, 3))).rename("logits")
        loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", ("batch",)))
        trainer = uf.Trainer(loss, uf.optim.AdamW(lr=0.02), engine)
        losses[engine] = trainer.fit([feeds], epochs=25).step_losses
    assert losses["compiled"] == pytest.approx(losses["reference"], rel=1e-3)
    assert trainer.explain(feeds).fallbacks == ()
    graph.save(tmp_path / "tuned.onnx", logits)
    assert run_in_onnxruntime(tmp_path / "tuned.onnx", feeds)[0].argmax(1).tolist() == feeds["labels"].tolist()


@pytest.mark.parametrize("write", [transformer, residual_network])
def test_recomputing_changes_no_step(write, tmp_path):
    feeds, losses = tokens(3, 9) if write is transformer else {"image": normal(2, 3, 12, 12)}, []
    for recompute in (False, True):
        graph = uf.load(write(tmp_path / "a.onnx"))
        graph.unfreeze()
        trainer = uf.Trainer(ops.mean(ops.tanh(graph.outputs[0] - 1)), uf.optim.SGD(lr=0.05), recompute=recompute)
        losses.append(trainer.fit([feeds], epochs=4).step_losses)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[0][-1] < losses[0][0]


def test_recomputing_keeps_fewer_activations():
    graph = uf.Graph()
    y = graph.placeholder("x", "float32", (None, 16))
    for layer in range(36):
        y = ops.tanh(y @ graph.parameter(f"w{layer}", normal(16, 16, seed=layer)))
    kept, recomputed = (
        uf.Trainer(ops.mean(y), uf.optim.SGD(), recompute=flag).explain({"x": normal(4096, 16)}).arena_bytes
        for flag in (False, True)
    )
    assert recomputed < 0.6 * kept


def test_an_empty_batch_is_named_as_the_cause():
    graph = uf.Graph()
    loss = uf.ops.mean(graph.placeholder("x", "float32", ("n", 2)) * graph.parameter("w", np.float32([1, 2])))
    with pytest.raises(uf.TrainingError, match="the batch is empty: the feed for 'x' has no rows"):
        uf.Trainer(loss, uf.optim.SGD(0.1)).step({"x": np.zeros((0, 2), "f")})
