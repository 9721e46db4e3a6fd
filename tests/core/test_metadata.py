import json
import pickle
import zipfile

import onnx
import onnxruntime
import pytest

import unfreeze as uf

ENTRIES = {"owner": "Zoë", "unfreeze": "a name that .fb files use too", "empty": ""}


@pytest.fixture
def graph():
    graph = uf.Graph()
    uf.ops.relu(graph.placeholder("x", "float32", ("batch", 2))).rename("y")
    graph.metadata.update(ENTRIES)
    return graph


@pytest.mark.parametrize("first", [".onnx", ".ufz", ".fb"])
def test_metadata_passes_through_every_format(graph, tmp_path, first):
    graph.save(tmp_path / f"first{first}")
    loaded = uf.load(tmp_path / f"first{first}")
    assert loaded.metadata == ENTRIES
    del loaded.metadata["empty"]
    loaded.metadata["owner"] = "us"
    loaded.save(tmp_path / "second.onnx")
    seen = onnxruntime.InferenceSession(tmp_path / "second.onnx").get_modelmeta().custom_metadata_map
    assert seen == {"owner": "us", "unfreeze": ENTRIES["unfreeze"]}


def test_derived_graphs_have_metadata_of_their_own(graph):
    for other in (graph.copy(), graph.extract("y"), graph.astype("float64"), pickle.loads(pickle.dumps(graph))):
        assert other.metadata == ENTRIES
        other.metadata.clear()
    assert graph.metadata == ENTRIES


@pytest.mark.parametrize("entries", [{"epochs": 3}, {1: "one"}, {"half a character": "\ud800"}])
def test_only_strings_are_saved(graph, tmp_path, entries):
    graph.metadata = entries
    with pytest.raises(uf.ModelFileError, match="metadata"):
        graph.save(tmp_path / "model.ufz")


def test_a_ufz_file_without_the_key_has_the_metadata_of_its_onnx_file(graph, tmp_path):
    graph.save(tmp_path / "model.onnx")
    uf.load(tmp_path / "model.onnx").save(tmp_path / "new.ufz")
    with zipfile.ZipFile(tmp_path / "new.ufz") as new, zipfile.ZipFile(tmp_path / "old.ufz", "w") as old:
        for name in new.namelist():
            content = new.read(name)
            if name == "graph.json":
                content = json.dumps({key: item for key, item in json.loads(content).items() if key != "metadata"})
            old.writestr(name, content)
    uf.load(tmp_path / "old.ufz").save(tmp_path / "again.onnx")
    assert {entry.key: entry.value for entry in onnx.load(tmp_path / "again.onnx").metadata_props} == ENTRIES
