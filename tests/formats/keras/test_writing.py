"""Writing back. `with_keras.py` has Keras itself open such files."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import unfreeze as uf
from tests.formats.keras.recorded import arrays_of, assert_gives, feeds_of, load

every_form = pytest.mark.parametrize(("major", "extension"), [(2, "h5"), (2, "keras"), (3, "h5"), (3, "keras")])


def change_weights(graph):
    for weight in graph.unfreeze("*"):
        weight.value = 0.9 * weight.value + 0.01


def assert_comes_back(graph, path, feeds):
    graph.save(path)
    assert_gives(uf.load(path), feeds, graph.run(feeds, engine="reference").values())


@every_form
@pytest.mark.parametrize("name", ["nested", "given_states", "attention"])
def test_new_weights(tmp_path, major, extension, name):
    graph = load(tmp_path, major, f"{name}.{extension}")
    change_weights(graph)
    assert_comes_back(graph, tmp_path / f"tuned.{extension}", feeds_of(graph, arrays_of(major, name)))


def test_an_unchanged_model_gives_the_same_bytes(tmp_path):
    load(tmp_path, 2, "adam.h5").save(tmp_path / "again.h5")
    assert (tmp_path / "again.h5").read_bytes() == (tmp_path / "adam.h5").read_bytes()


@every_form
def test_after_training_with_a_new_head_and_adapters(tmp_path, major, extension):
    graph, x = load(tmp_path, major, f"adam.{extension}"), arrays_of(major, "adam")["x"]
    uf.tuning.add_lora(graph, "hidden/kernel", rank=2)
    loss = uf.ops.cross_entropy(uf.tuning.replace_head(graph, 5, seed=0), np.arange(6) % 5)
    trainer = uf.Trainer(loss, uf.optim.SGD(0.5), "reference", training_mode="batch_norm")
    trainer.step({"x": x}), trainer.step({"x": x})
    graph.metadata["classes"] = "é"
    assert_comes_back(graph, path := tmp_path / f"tuned.{extension}", {"x": x})
    tuned = uf.load(path)
    assert (tuned["scores/kernel"].shape, tuned.metadata) == ((4, 5), {"classes": "é"})


@every_form
def test_a_head_on_top_of_the_model(tmp_path, major, extension):
    graph, x = load(tmp_path, major, f"adam.{extension}"), arrays_of(major, "adam")["x"]
    weight = graph.parameter("weight", np.arange(6, dtype=np.float32).reshape(3, 2))
    graph.outputs = [uf.ops.sigmoid(uf.ops.linear(graph["scores"], weight))]
    assert_comes_back(graph, path := tmp_path / f"tuned.{extension}", {"x": x})
    assert uf.load(path)["head/kernel"].shape == (3, 2)


def test_after_a_stay_in_a_ufz_file_and_renaming(tmp_path):
    load(tmp_path, 3, "given_states.keras").save(tmp_path / "model.ufz")
    graph = uf.load(tmp_path / "model.ufz")
    change_weights(graph)
    next(iter(graph.parameters.values())).rename("first")
    assert_comes_back(graph, tmp_path / "tuned.keras", feeds_of(graph, arrays_of(3, "given_states")))


def test_other_edits_are_refused_by_node(tmp_path):
    graph = load(tmp_path, 3, "adam.h5")
    with graph.scope("extra"):
        graph.replace("hidden", graph["hidden"] * 2)
    with pytest.raises(uf.ModelFileError, match=r"differs from its file at:\n.*multiply.*\nUndo those edits"):
        graph.save(tmp_path / "tuned.h5")
    assert not (tmp_path / "tuned.h5").exists()


def test_untying_a_shared_layer_is_refused(tmp_path):
    graph = load(tmp_path, 3, "nested.h5")
    other = graph.constant("other", graph["shared/kernel"].value + 1)
    graph.replace("shared", uf.ops.linear(graph["a"], other, graph["shared/bias"]))
    with pytest.raises(uf.ModelFileError, match="differs from its file"):
        graph.save(tmp_path / "tuned.h5")


def test_only_the_form_that_was_read_is_written(tmp_path):
    with pytest.raises(uf.ModelFileError, match=r"read as \.h5"):
        load(tmp_path, 3, "adam.h5").save(tmp_path / "tuned.keras")
    (graph := uf.Graph()).placeholder("x", "float32", ()) + 1
    with pytest.raises(uf.ModelFileError, match="only a graph that was read from a Keras file"):
        graph.save(tmp_path / "new.h5")


def test_json_with_the_weights_of_keras_2(tmp_path):
    whole, feeds = load(tmp_path, 2, "adam.h5"), {"x": arrays_of(2, "adam")["x"]}
    with h5py.File(tmp_path / "adam.h5") as file, h5py.File(tmp_path / "net_weights.h5", "w") as weights:
        (tmp_path / "net.json").write_text(file.attrs["model_config"].replace('"hidden"', '"renamed"'))
        weights.attrs.update(file["model_weights"].attrs)
        for name in file["model_weights"]:
            file["model_weights"].copy(name, weights)
    graph = uf.load(tmp_path / "net.json")
    assert_gives(graph, feeds, whole.run(feeds).values())
    change_weights(graph)
    assert_comes_back(graph, tmp_path / "tuned.h5", feeds)
    with pytest.raises(uf.ModelFileError, match="without a model's architecture"):
        uf.load(tmp_path / "net_weights.h5")


def test_json_with_the_weights_of_keras_3_and_an_unzipped_archive(tmp_path):
    whole, feeds = load(tmp_path, 3, "adam.keras"), {"x": arrays_of(3, "adam")["x"]}
    with zipfile.ZipFile(tmp_path / "adam.keras") as archive:
        archive.extractall(folder := tmp_path / "unzipped")
    (tmp_path / "net.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()), indent=2))
    for graph in (uf.load(folder), uf.keras.load(tmp_path / "net.json", weights=folder / "model.weights.h5")):
        assert_gives(graph, feeds, whole.run(feeds).values())
        assert_comes_back(graph, tmp_path / "tuned.keras", feeds)
    with pytest.raises(uf.ModelFileError, match=r"without weights, and no 'net\.h5' lies beside it"):
        uf.load(tmp_path / "net.json")
