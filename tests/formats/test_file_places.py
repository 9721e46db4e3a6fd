"""Models in a hub's cache, at a hub's addresses, on Windows, and with their tensors in every kind of field."""

import hashlib
import itertools
import os

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.onnx_layers import model_of, normal
from unfreeze.core import mapped
from unfreeze.formats.hub import hub_parts

WEIGHT, FEEDS = normal(80, 80), {"x": np.eye(80, dtype=np.float32)}


def product():
    return model_of([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], FEEDS, {"w": WEIGHT}, ["y"])


@pytest.mark.parametrize("shared", [(), ("data",), ("model.onnx", "data")])
@pytest.mark.parametrize("through_link", [False, True])
def test_a_cache_is_read_and_its_blobs_are_never_written(tmp_path, shared, through_link):
    onnx.save(product(), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    repository, blobs = tmp_path / "hub/models--a--b", {}
    for name in ("model.onnx", "data"):
        digest = hashlib.sha256(content := (tmp_path / name).read_bytes()).hexdigest()
        chain = [repository / "snapshots/main/onnx" / name, repository / "blobs" / digest]
        chain += [tmp_path / "hub/blobs" / digest[:2] / digest] * (name in shared)
        for link in chain:
            link.parent.mkdir(parents=True, exist_ok=True)
        for link, target in itertools.pairwise(chain):
            link.symlink_to(os.path.relpath(target, link.parent))
        blobs[(tmp_path / name).rename(chain[-1])] = content
    path = repository / "snapshots/main/onnx/model.onnx"
    if through_link:
        (tmp_path / "mine.onnx").symlink_to(path)
        path = tmp_path / "mine.onnx"
    graph = uf.load(path)
    assert np.array_equal(graph["w"].value, WEIGHT)
    graph.unfreeze()[0].value = WEIGHT * 2
    graph.save(path, external_data=True)
    assert np.array_equal(uf.load(path)["w"].value, WEIGHT * 2)
    assert {
        blob: blob.read_bytes() for blob in tmp_path.glob("hub/**/blobs/**/*") if blob in blobs or blob.suffix
    } == blobs


@pytest.mark.parametrize("revision", ["", "@v1", "@refs/pr/1", "@refs/convert/parquet", "@team%2Fbranch"])
@pytest.mark.parametrize("repository", ["hf://a/b", "hf://datasets/a/b"])
def test_hub_addresses(repository, revision):
    found, file = hub_parts(f"{repository}{revision}/onnx/model.onnx")
    assert (found, str(file)) == (repository + revision, "onnx/model.onnx")


def test_nothing_is_mapped_where_a_mapped_file_cannot_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "SMALLEST_MAPPED", 1)
    uf.onnx.from_model(product()).save(path := tmp_path / "model.onnx", external_data=True)
    assert mapped.files_behind([uf.load(path)["w"].value])
    monkeypatch.setattr(mapped, "CAN_REPLACE_MAPPED", False)
    assert not mapped.files_behind([uf.load(path)["w"].value])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("as_node", [False, True])
def test_weights_come_back_from_every_field(tmp_path, raw, as_node):
    model = product()
    tensor = onnx.helper.make_tensor("w", 1, WEIGHT.shape, WEIGHT.tobytes() if raw else WEIGHT.ravel(), raw)
    model.graph.ClearField("initializer")
    if as_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, path := tmp_path / "model.onnx")
    uf.load(path).save(path)
    assert np.array_equal(uf.onnx.from_model(onnx.load(path)).run(FEEDS)["y"], WEIGHT)


@pytest.mark.parametrize("name", ["*", "?", "??", "-1", "None", "unk", "<unknown>", "dynamic", "_"])
def test_axes_that_are_only_marked_unknown_need_not_be_equal(name):
    model = model_of([onnx.helper.make_node("Relu", ["x"], ["y"])], FEEDS, {}, ["y"])
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = name
    assert uf.onnx.from_model(model).run({"x": normal(2, 3)})["y"].shape == (2, 3)
