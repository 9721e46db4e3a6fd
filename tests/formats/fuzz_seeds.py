"""Sound files of every format, for the fuzzer to damage. Each comes as bytes, and as a tree to write anew."""

import functools
import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

import h5py
import numpy as np
import onnx
from google.protobuf import text_format

import unfreeze as uf
from tests.formats.keras import recorded
from tests.formats.samediff import flat_files
from tests.formats.tensorflow import tensorflow_text as text
from tests.formats.tensorflow.tensorflow_text import BOOL, FLOAT, INT, STRING, const, func, function, node, placeholder
from tests.formats.tensorflow.test_tensorflow_saved_model import signature, write
from tests.formats.tflite import cases as lite_cases
from tests.formats.tflite import lite_files
from tests.support.helpers import normal, write_onnx
from unfreeze import ops
from unfreeze.formats.keras import source
from unfreeze.formats.samediff import records
from unfreeze.formats.tensorflow import schemas
from unfreeze.formats.tflite import flat
from unfreeze.formats.tflite.container import LiteFile

FEEDS = {"x": normal(3, 4), "n": 3, "p": True}


@dataclass
class Seed:
    entry: str
    """What to load: a file among `files`, or "." for their folder."""
    files: dict[str, bytes]
    parse: Callable | None = None
    """Gives a new tree."""
    encode: Callable | None = None
    """Gives the files that change with the tree."""
    feeds: dict = field(default_factory=lambda: FEEDS)


def files_in(folder):
    return {str(item.relative_to(folder)): item.read_bytes() for item in sorted(folder.rglob("*")) if item.is_file()}


def proto_seed(files, name, message, entry=None, **options):
    parse = functools.partial(message.FromString, files[name])
    return Seed(entry or name, files, parse, lambda tree: {name: tree.SerializeToString(deterministic=True)}, **options)


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, compression)
    return content.getvalue()


def ufz_seed(content, **options):
    """The tree holds the documents and the headers of the tensors. Checksums are made anew, so that they pass."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    ends = {name: 8 + int.from_bytes(item[:8], "little") for name, item in members.items() if "safetensors" in name}

    def parse():
        return [json.loads(item[8 : ends[name]] if name in ends else item) for name, item in members.items()]

    def encode(tree):
        texts = {name: json.dumps(item).encode() for name, item in zip(members, tree, strict=False)}
        for name in ends.keys() & texts.keys():
            texts[name] = len(texts[name]).to_bytes(8, "little") + texts[name] + members[name][ends[name] :]
        return {"m.ufz": zipped(texts)}

    return Seed("m.ufz", {"m.ufz": content}, parse, encode, **options)


def flat_seed(content, name="m.fb", wrap=bytes, **options):
    def encode(tree):
        return {name: wrap(records.encode(tree))}

    return Seed(name, {name: wrap(content)}, lambda: records.decode(records.FlatGraph, content), encode, **options)


def sharded(content):
    """A .sdz of two shards, with one array after the graph."""
    other = flat_files.File()
    other.variable("spare", flat_files.CONSTANT, "float32", {3: np.int64([2])})
    first = flat_files.File()
    first.content = lambda: bytes(content)
    shards = flat_files.sdnb(first), flat_files.sdnb(other, {"spare": bytes(8)})
    return {f"m.shard{place}-of-2.sdnb": shard for place, shard in enumerate(shards)}


def network():
    graph = uf.Graph()
    x, n = graph.placeholder("x", "float32", ("batch", 4)), graph.placeholder("n", "int64", ())
    hidden = ops.tanh(x @ graph.parameter("w", normal(4, 80)) + graph.parameter("b", normal(80)))
    loss = ops.mean(ops.softmax(ops.reshape(hidden, (-1, 8, 10)))[:, 1:3]).rename("loss")
    _, grown = ops.while_loop(lambda i, v: i < n, lambda i, v: (i + 1, v * 2), (np.int64(0), x))
    graph.outputs = [loss, ops.cond(graph.placeholder("p", "bool", ()), lambda: grown + 1, lambda: -x).rename("y")]
    uf.Trainer(loss, uf.optim.Adam(variant="samediff"), "reference").fit({"x": FEEDS["x"]}, epochs=1, batch_size=2)
    return graph


def saved(graph, path, **options):
    graph.save(path, **options)
    return path.read_bytes()


_NESTED_ONNX = """<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
g (float[batch, 4] x, int64 n, bool p) => (y, rows, sums, z) {
    shape = Constant<value = int64[2] {2, 4}>()
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    a, b = Split<axis = 1, num_outputs = 2>(ones)
    y, rows = Loop(n, p, x) <body = body (int64 i, bool c, float[batch, 4] v) => (go, next, row) {
        go = Identity(c)
        next = If(p) <then_branch = t () => (r) { r = local.Scaled<by = 2.0>(v) },
                      else_branch = e () => (r) <float[4] w = {1, 2, 3, 4}> { r = Add(v, w) }>
        row = ReduceSum(next, axes) }>
    sums = Scan<num_scan_inputs = 1, body = step (float[4] item) => (out) { out = Mul(item, sparse) }>(x)
    z = MatMul(a, b) }
<domain: "local", opset_import: ["" : 21, "local" : 1]> Scaled <by> (a) => (b) {
    k = Constant<value_float: float = @by>() m = Mul(a, k) b = local.Inner(m) }
<domain: "local", opset_import: ["" : 21]> Inner (a) => (b) { b = Relu(a) }"""


def nested_onnx(folder):
    model = onnx.load(write_onnx(folder / "m.onnx", _NESTED_ONNX, axes=np.int64([0])))
    values, indices = onnx.numpy_helper.from_array(normal(2), "sparse"), onnx.numpy_helper.from_array(np.int64([0, 3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    return proto_seed({"m.onnx": model.SerializeToString()}, "m.onnx", onnx.ModelProto)


def external_onnx(folder):
    network().save(folder / "m.onnx", external_data=True)
    return proto_seed(files_in(folder), "m.onnx", onnx.ModelProto)


_GRAPH_DEF = (
    *(placeholder("x", FLOAT, None, 4), placeholder("n", INT), placeholder("p", BOOL), const("zero", 0)),
    text.stored("w", "DT_FLOAT", [4, 4], "float_val: 0.5"),
    *(node("product", "MatMul", "x", "w"), node("halves", "Split", "one", "product", num_split=2), const("one", 1)),
    *(node("switch", "Switch", "halves:1", "p"), node("no", "Neg", "switch"), node("y", "Merge", "no", "switch:1")),
    text.frame("old", {"i": ("zero", "plus")}, "less", [("n", "n"), ("one", "one")]),
    *(node("less", "Less", "old/i", "old/n"), node("plus", "Add", "old/i/now", "old/one")),
    *(const("sizes", [4]), node("list", "TensorListReserve", "sizes", "n", element_dtype=FLOAT)),
    node("new", "While", "zero", "n", "list", "x", cond=func("goes_on"), body=func("step")),
    node("rows", "TensorListStack", "new:2", "sizes", element_dtype=FLOAT),
    function("goes_on", "inax", ["less:z:0"], node("less", "Less", "i", "n")),
    function(
        "step",
        "inax",
        ["next:z:0", "n", "set:output_handle:0", "x"],
        *(const("one", 1), node("next", "AddV2", "i", "one:output:0"), const("axis", 0)),
        node("row", "GatherV2", "x", "i", "axis:output:0"),
        node("set", "TensorListSetItem", "a", "i", "row:output:0", element_dtype=FLOAT),
    ),
)


def graph_def(folder, parts=_GRAPH_DEF, **options):
    content = text_format.Parse(text.graph_text(*parts), schemas.Graph()).SerializeToString(deterministic=True)
    return proto_seed({"m.pb": content}, "m.pb", schemas.Graph, **options)


def graph_def_text(folder):
    def encode(tree):
        return {"m.pbtxt": text_format.MessageToString(tree, as_one_line=True).encode()}

    parse = graph_def(folder).parse
    return Seed("m.pbtxt", encode(parse()), parse, encode)


def saved_model(folder):
    parts = (
        node("kernel", "VarHandleOp", dtype=FLOAT, shape=text.shape(2, 2)),
        node("bias", "VarHandleOp", dtype=FLOAT, shape=text.shape(2)),
        *(placeholder("in", FLOAT, None, 2), placeholder("file", STRING)),
        node("call", "StatefulPartitionedCall", "in", "kernel", "bias", f=func("f")),
        node("restore", "StatefulPartitionedCall", "file", "kernel", "bias", f=func("load")),
        function(
            "f",
            "xwb",
            ["y:z:0"],
            *(node(f"read_{name}", "ReadVariableOp", name) for name in "wb"),
            node("product", "MatMul", "x", "read_w:value:0"),
            node("y", "AddV2", "product:product:0", "read_b:value:0"),
        ),
        function(
            "load",
            ["file", "w", "b"],
            [],
            *(const("keys", ["layer/0", "layer/1"]), node("all", "RestoreV2", "file", "keys:output:0")),
            node("c", "AssignVariableOp", "w", "all:tensors:0"),
            node("d", "AssignVariableOp", "b", "all:tensors:1"),
            controls="cd",
        ),
    )
    write(folder, parts, [signature("serving_default", {"x": "in:0"}, {"y": "call:0"})])
    return proto_seed(files_in(folder), "saved_model.pb", schemas.SavedModel, ".", feeds={"x": normal(3, 2)})


def variables(folder):
    """The tree is the checkpoint's index, whose checksums are made anew."""
    from tests.formats.tensorflow.test_tensorflow_saved_model import masked, varints
    from unfreeze.formats.tensorflow import checkpoint

    seed = saved_model(folder)
    entries = checkpoint._entries(seed.files["variables/variables.index"])

    def parse():
        return [
            (schemas.BundleEntry if key else schemas.BundleHeader).FromString(item) for key, item in entries.items()
        ]

    def encode(tree):
        table = bytearray()

        def add_block(pairs):
            block = (
                b"".join(varints(0, len(key), len(item)) + key + item for key, item in pairs) + bytes(4) + b"\1\0\0\0"
            )
            handle = varints(len(table), len(block))
            table.extend(block + b"\0" + masked(block + b"\0").to_bytes(4, "little"))
            return handle

        index = add_block([(b"z", add_block(zip(entries, (item.SerializeToString() for item in tree), strict=False)))])
        footer = (varints(0, 0) + index).ljust(40, b"\0") + seed.files["variables/variables.index"][-8:]
        return {"variables/variables.index": bytes(table) + footer}

    return Seed(".", seed.files, parse, encode, seed.feeds)


def flat_network(folder, **options):
    return flat_seed(saved(network(), folder / "m.fb"), **options)


def array(folder):
    uf.nd4j.write_array(folder / "m.bin", normal(2, 3))
    return Seed("m.bin", files_in(folder))


def lite_seed(model):
    """The tree is one of dictionaries and lists, in which "" names the table."""

    def plain(value):
        if isinstance(value, flat.Record):
            return {"": value.layout.name} | {name: plain(item) for name, item in value.present.items()}
        if isinstance(value, np.ndarray):
            return value.tobytes() if value.dtype == np.uint8 else value.tolist()
        return list(map(plain, value)) if isinstance(value, list) else value

    def record(value):
        if isinstance(value, dict):
            return lite_files.new(value[""], **{name: record(item) for name, item in value.items() if name})
        if isinstance(value, bytes):
            return np.frombuffer(value, np.uint8)
        return list(map(record, value)) if isinstance(value, list) else value

    def encode(tree):
        try:
            return {"m.tflite": bytes(flat.encode(record(tree), b"TFL3"))}
        except KeyError as error:
            raise ValueError from error

    content = model.content()
    return Seed("m.tflite", {"m.tflite": content}, lambda: plain(LiteFile(content).model), encode, {})


def keras_seed(folder, major, name):
    """The tree is the architecture."""
    content, arrays = recorded.members(major)[name], recorded.arrays_of(major, name)
    feeds = recorded.feeds_of(recorded.load(folder, major, name), arrays)

    def encode(tree):
        if name.endswith(".keras"):
            return {name: zipped(source.unzipped(content) | {"config.json": json.dumps(tree).encode()})}
        with h5py.File(edited := io.BytesIO(content), "r+") as file:
            file.attrs["model_config"] = json.dumps(tree)
        return {name: edited.getvalue()}

    return Seed(name, {name: content}, lambda: source.parse(content).document, encode, feeds)


SEEDS = {
    **{
        f"keras-{name}": functools.partial(keras_seed, major=major, name=name)
        for major, name in ((2, "nested.h5"), (3, "given_states.keras"), (3, "reshaping.h5"))
    },
    **{
        f"tflite-{name}": lambda folder, name=name: lite_seed(lite_cases.build(name))
        for name in ("classifier-int4", "classifier-sparse", "loop", "variable", "detections-fast")
    },
    "onnx": nested_onnx,
    "onnx-external": external_onnx,
    "graphdef": graph_def,
    "graphdef-text": graph_def_text,
    "saved-model": saved_model,
    "variables": variables,
    "fb": flat_network,
    "sdnb": lambda folder: Seed("m.shard0-of-2.sdnb", sharded(saved(network(), folder / "m.fb"))),
    "sdz": lambda folder: flat_network(folder, name="m.sdz", wrap=lambda it: zipped(sharded(it), zipfile.ZIP_DEFLATED)),
    "ufz-checkpoint": lambda folder: ufz_seed(saved(network(), folder / "m.ufz")),
    "ufz-of-onnx": lambda folder: ufz_seed(saved(uf.onnx.from_model(nested_onnx(folder).parse()), folder / "m.ufz")),
    "array": array,
}
"""Each takes an empty folder."""


def one_op(kind, folder, random):
    """A file of one op, drawn from the samples that the other tests use. None if the format cannot hold it."""
    if kind == "graphdef":
        from tests.formats.tensorflow.tensorflow_cases import ROWS
        from tests.formats.tensorflow.test_tensorflow_ops import load

        row = random.choice(ROWS)
        _, feeds = load(folder, row.op, row.inputs, row.attributes, random.choice([None, "batch", "rank"]))
        content = text_format.Parse((folder / "graph.pbtxt").read_text(), schemas.Graph())
        return proto_seed({"m.pb": content.SerializeToString(deterministic=True)}, "m.pb", schemas.Graph, feeds=feeds)
    if kind == "onnx":
        from tests.formats.onnx.test_onnx_nodes import CASES, plain

        case = CASES[random.choice(sorted(name for name in CASES if "expanded" not in name))]
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        feeds = {info.name: plain(item) for info, item in zip(model.graph.input, case.data_sets[0][0], strict=False)}
        for name, item in list(feeds.items()):  # so that sizes and axes get damaged too
            if isinstance(item, np.ndarray) and item.size < 9 and random.random() < 0.7:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        return proto_seed({"m.onnx": model.SerializeToString()}, "m.onnx", onnx.ModelProto, feeds=feeds)
    from tests.ops.samples import SAMPLES
    from tests.support.sample_graphs import build

    graph, feeds, outputs = build(random.choice(SAMPLES), random.choice(["static", "symbolic"]))
    try:
        content = saved(graph, folder / f"m.{kind}", outputs=outputs)
    except uf.UnsupportedOpError:
        return None
    return (ufz_seed if kind == "ufz" else flat_seed)(content, feeds=feeds)
