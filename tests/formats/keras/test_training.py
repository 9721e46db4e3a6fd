"""Training as the file says."""

import numpy as np
import pytest

import unfreeze as uf
from tests.formats.keras.keras_cases import TRAINED
from tests.formats.keras.recorded import arrays_of, assert_close, feeds_of, load


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize(("major", "extension"), [(2, "h5"), (2, "keras"), (3, "h5"), (3, "keras")])
def test_steps_go_on_as_in_keras(tmp_path, major, name, extension):
    """The model has regularisers, a constraint, a batch norm that moves and one that is frozen."""
    graph, arrays = load(tmp_path, major, f"{name}.{extension}"), arrays_of(major, name)
    assert [item.name for item in graph.inputs] == ["x"]
    trainer = uf.Trainer.from_config(graph, engine="reference")
    assert trainer.steps == 2
    assert_close([trainer.step({"x": arrays["x"], "scores/target": arrays["y"]}) for _ in range(2)], arrays["losses"])
    assert_close(graph.run({"x": arrays["x"]})["scores"], arrays["after"])


def test_fit_takes_inputs_and_targets_in_order(tmp_path):
    graph, arrays = load(tmp_path, 3, "adam.keras"), arrays_of(3, "adam")
    trainer, data = uf.Trainer.from_config(graph, engine="reference"), (arrays["x"], arrays["y"])
    before = trainer.evaluate(data)["loss"]
    trainer.fit(data, 20)
    assert trainer.evaluate(data)["loss"] < before


def test_a_loss_of_ones_own_keeps_the_constraints_and_can_add_the_penalty(tmp_path):
    graph, feeds = load(tmp_path, 2, "sgd.h5"), {"x": arrays_of(2, "sgd")["x"]}
    penalty, kernel = uf.keras.penalty(graph), graph["conv/kernel"].value
    got = graph.run(feeds, [penalty, "hidden"])
    activity = 0.01 * np.sum(got["hidden"] ** 2) / 6
    assert_close(got[penalty.name], 0.01 * abs(kernel).sum() + 0.02 * np.sum(kernel**2) + activity)
    graph.unfreeze("hidden/*")
    uf.Trainer(uf.ops.sum(graph["hidden"]), uf.optim.SGD(10.0), "reference").step(feeds)
    assert_close(np.linalg.norm(graph["hidden/kernel"].value, axis=0), np.full(4, 0.8))


@pytest.mark.parametrize("kind", ["dropout", "spatial_dropout1d", "gaussian_noise", "gaussian_dropout"])
def test_noise_is_on_in_training_mode_only(tmp_path, kind):
    """Each layer is given ones, and the loss is the mean square of what it adds."""
    graph = load(tmp_path, 3, "dense.h5")
    (node,) = [node for node in graph.nodes if node.name == kind and "site" in str(node)]
    feeds = {node.inputs[0].name: np.ones((4000, 3, 4), np.float32)}
    loss = uf.ops.mean((graph[kind] - graph.parameter("one", np.float32(1))) ** 2)
    variance = {"dropout": 0.3 / 0.7, "gaussian_noise": 1}.get(kind, 0.2 / 0.8)
    trainer = uf.Trainer(loss, uf.optim.SGD(0.0), "reference", training_mode="dropout")
    assert trainer.step(feeds) == pytest.approx(variance, rel=0.06)
    assert graph.run(feeds, loss)[loss.name] == 0


def test_recurrent_dropout_is_on_in_training_mode(tmp_path):
    graph = load(tmp_path, 3, "recurrent.h5")
    feeds, loss = feeds_of(graph, arrays_of(3, "recurrent")), uf.ops.sum(graph.outputs[4])
    graph.unfreeze(graph.outputs[4].name + "/*")
    trainer = uf.Trainer(loss, uf.optim.SGD(0.0), "reference", training_mode="dropout")
    assert len({trainer.step(feeds) for _ in range(4)}) > 1


def test_a_file_that_was_never_compiled(tmp_path):
    with pytest.raises(uf.TrainingError, match="no training config"):
        uf.Trainer.from_config(load(tmp_path, 3, "dense.keras"))
