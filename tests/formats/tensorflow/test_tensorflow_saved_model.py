"""SavedModel folders, with checkpoints that this file writes from the description of the format."""

import struct

import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_array_equal

import unfreeze as uf
from tests.formats.tensorflow.tensorflow_text import (
    FLOAT,
    STRING,
    const,
    func,
    function,
    graph_text,
    node,
    placeholder,
    shape,
)
from unfreeze.formats.tensorflow import schemas

KERNEL, BIAS = np.array([[1, 2], [3, 4]], np.float32), np.array([10, 20], np.float32)


def bitwise_crc32c(content):
    state = 0xFFFFFFFF
    for byte in content:
        state ^= byte
        for _ in range(8):
            state = (state >> 1) ^ (0x82F63B78 if state & 1 else 0)
    return state ^ 0xFFFFFFFF


def masked(content):
    crc = bitwise_crc32c(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def varints(*numbers):
    return b"".join(bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varints(n // 128) for n in numbers)


def write_checkpoint(folder, arrays):
    """One shard for each array, and two entries in each block, of which the second shares a prefix with the first."""
    folder.mkdir()
    entries = [(b"", schemas.BundleHeader(num_shards=len(arrays)).SerializeToString())]
    for shard, (key, array) in enumerate(sorted(arrays.items())):
        content = array.tobytes()
        (folder / f"variables.data-{shard:05}-of-{len(arrays):05}").write_bytes(b"pad" + content)
        entry = schemas.BundleEntry(dtype=1, shard_id=shard, offset=3, size=len(content), crc32c=masked(content))
        for size in array.shape:
            entry.shape.dim.add(size=size)
        entries.append((key.encode(), entry.SerializeToString()))
    table = bytearray()

    def add_block(pairs):
        block, previous = b"", b""
        for key, value in pairs:
            shared = next((place for place, byte in enumerate(previous) if byte != key[place]), len(previous))
            block, previous = block + varints(shared, len(key) - shared, len(value)) + key[shared:] + value, key
        block += struct.pack("<II", 0, 1)
        handle = varints(len(table), len(block))
        table.extend(block + b"\0" + struct.pack("<I", masked(block + b"\0")))
        return handle

    blocks = [entries[:1], *(entries[start : start + 2] for start in range(1, len(entries), 2))]
    index = [(block[-1][0], add_block(block)) for block in blocks]
    footer = (add_block([]) + add_block(index)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    (folder / "variables.index").write_bytes(table + footer)


def signature(name, inputs, outputs):
    sides = [
        f'{side} {{ key: "{key}" value {{ name: "{tensor}" dtype: DT_FLOAT tensor_shape {{ unknown_rank: true }} }} }}'
        for side, tensors in (("inputs", inputs), ("outputs", outputs))
        for key, tensor in tensors.items()
    ]
    return f'signature_def {{ key: "{name}" value {{ {" ".join(sides)} }} }}'


def write(folder, parts, signatures, as_text=False):
    meta = f'graph_def {{ {graph_text(*parts)} }} saver_def {{ restore_op_name: "restore" }} {" ".join(signatures)}'
    text = f"saved_model_schema_version: 1 meta_graphs {{ {meta} }}"
    if as_text:
        (folder / "saved_model.pbtxt").write_text(text)
    else:
        (folder / "saved_model.pb").write_bytes(text_format.Parse(text, schemas.SavedModel()).SerializeToString())
    write_checkpoint(folder / "variables", {"layer/0": KERNEL, "layer/1": BIAS})
    return folder


@pytest.fixture
def model(tmp_path):
    """As TensorFlow 2 writes it."""
    parts = (
        node("dense/kernel", "VarHandleOp", dtype=FLOAT, shape=shape(2, 2), shared_name="dense/kernel"),
        node("dense/bias", "VarHandleOp", dtype=FLOAT, shape=shape(2)),
        placeholder("serving_default_features", FLOAT, None, 2),
        placeholder("file", STRING),
        node("call", "StatefulPartitionedCall", "serving_default_features", "dense/kernel", "dense/bias", f=func("f")),
        node("bump", "AssignAddVariableOp", "dense/bias", "step"),
        const("step", [1.0, 2.0]),
        node("bumped", "ReadVariableOp", "dense/bias", "^bump"),
        node("restore", "StatefulPartitionedCall", "file", "dense/bias", "dense/kernel", f=func("load")),
        node("unrelated", "Whistle"),
        function(
            "f",
            ["x", "w", "b"],
            ["y:z:0"],
            *(node(f"read_{name}", "ReadVariableOp", name) for name in "wb"),
            const("scale", [2.0, 3.0]),
            node("scaled", "Mul", "x", "scale:output:0"),
            node("product", "MatMul", "scaled:z:0", "read_w:value:0"),
            node("y", "AddV2", "product:product:0", "read_b:value:0"),
        ),
        function(
            "load",
            ["file", "first", "second"],
            [],
            const("keys", ["layer/0", "layer/1"]),
            node("all", "RestoreV2", "file", "keys:output:0"),
            node("copy", "Identity", "all:tensors:1"),
            node("a", "AssignVariableOp", "first", "copy:output:0"),
            node("b", "AssignVariableOp", "second", "all:tensors:0"),
            controls="ab",
        ),
    )
    serving = signature("serving_default", {"features": "serving_default_features:0"}, {"scores": "call:0"})
    return write(tmp_path, parts, [serving, signature("bump", {}, {"bias": "bumped:0"})])


def test_the_default_signature_gives_the_names_and_the_variables_are_the_weights(model):
    for path in (model, model / "saved_model.pb"):
        graph = uf.load(path)
        assert [item.name for item in (*graph.inputs, *graph.outputs)] == ["features", "scores"]
        assert_array_equal(graph.run({"features": [[1, 1]]})["scores"], [[2, 3] @ KERNEL + BIAS])
    assert [item.name for item in graph.unfreeze()] == ["dense/kernel", "dense/bias"]
    assert_array_equal(
        graph.gradients({"features": [[1, 1]]}, "scores", "dense/kernel")["dense/kernel"], [[2, 2], [3, 3]]
    )


def test_another_signature_can_be_chosen_and_state_is_warned_of(model):
    with pytest.warns(UserWarning, match="assigns to .'dense/bias'."):
        assert_array_equal(uf.load(model, signature="bump").run()["bias"], [11, 22])
    with pytest.raises(uf.ModelFileError, match=r"\['bump', 'serving_default'\], got 'train'"):
        uf.load(model, signature="train")
    with pytest.raises(
        uf.ModelFileError, match="a SavedModel or a TensorFlow Lite file, as only those have the option signature"
    ):
        uf.load(model / "variables" / "variables.index", signature="bump")


def test_a_tensorflow_1_model_may_start_anywhere_and_reuse_names_as_keys(tmp_path):
    parts = (
        node("w", "VariableV2", dtype=FLOAT, shape=shape(2, 2)),
        const("keys", ["layer/0"]),
        node("all", "RestoreV2", "keys", "keys"),
        node("w/restore", "Assign", "w", "all"),
        node("restore", "NoOp", "^w/restore"),
        node("decoded", "Whistle"),
        node("y", "Mul", "decoded", "w"),
        node("z", "Neg", "y"),
    )
    graph = uf.load(write(tmp_path, parts, [signature("only", {"x": "decoded:0"}, {"y": "z:0"})], as_text=True))
    assert_array_equal(graph.run({"x": 2})["y"], -2 * KERNEL)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("variables.index", lambda content: content[:-1], "cut-off"),
        ("variables.index", lambda content: content.replace(b"layer", b"lazer"), "index to match its checksum"),
        ("variables.data-00000-of-00002", lambda content: content[:-1], "cut off"),
        ("variables.data-00001-of-00002", lambda content: content[:-1] + b"\0", "'layer/1' to match its checksum"),
    ],
)
def test_a_damaged_checkpoint_is_refused(model, file, damage, message):
    path = model / "variables" / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(uf.ModelFileError, match=message):
        uf.load(model)
    path.unlink()
    with pytest.raises(uf.ModelFileError, match="missing"):
        uf.load(model)


def test_a_signature_is_cut_at_its_keys_or_at_inner_tensors(model):
    whole, feeds = uf.load(model), {"features": [[1, 1]]}
    for name in ("scores", whole.nodes[0].outputs[0].name):
        part = uf.load(model, inputs=["features"], outputs=[name])
        assert [item.name for item in (*part.inputs, *part.outputs)] == ["features", name]
        assert_array_equal(part.run(feeds)[name], whole.run(feeds, name)[name])
