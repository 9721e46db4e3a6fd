"""Small files that ask for too much, files that point outside themselves, and loops that never end."""

import os
import signal
import struct
import sys
import zipfile

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.formats import fuzz_seeds
from tests.formats.fuzz_mutants import write_files
from tests.formats.tensorflow import tensorflow_text as text
from tests.formats.tensorflow.tensorflow_text import FLOAT, const, func, function, node, placeholder
from tests.formats.tflite import lite_files
from tests.support.helpers import ENGINES, write_onnx
from unfreeze import ops
from unfreeze._util import limits

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and timers")
HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'


def onnx_calls(folder, depth, fan):
    def body(callee):
        return " ".join(f"v{place + 1} = {callee}(v{place})" for place in range(fan))

    functions = "".join(
        f'<domain: "local", opset_import: ["" : 21, "local" : 1]> F{level} (v0) => (v{fan}) '
        f"{{ {body(f'local.F{level - 1}' if level else 'Neg')} }}"
        for level in range(depth)
    )
    return write_onnx(folder / "m.onnx", f"{HEADER} g (float x) => (y) {{ y = local.F{depth - 1}(x) }} {functions}")


def graph_def(folder, *parts):
    (folder / "m.pbtxt").write_text(text.graph_text(*parts))
    return folder / "m.pbtxt"


def tensorflow_calls(folder, depth, fan):
    def body(level):
        sources = ["x", *(f"v{place}:output:0" for place in range(fan))]
        op, attributes = ("PartitionedCall", {"f": func(f"f{level - 1}")}) if level else ("Identity", {})
        return [sources[-1]], *(node(f"v{place}", op, sources[place], **attributes) for place in range(fan))

    call = node("y", "PartitionedCall", "x", f=func(f"f{depth - 1}"))
    return graph_def(folder, placeholder("x", FLOAT), call, *(function(f"f{n}", "x", *body(n)) for n in range(depth)))


def edited_ufz(folder, graph, change):
    seed = fuzz_seeds.ufz_seed(fuzz_seeds.saved(graph, folder / "m.ufz"))
    change((tree := seed.parse())[1])
    write_files(folder, seed.encode(tree))
    return folder / "m.ufz"


def ufz_calls(folder, depth, fan):
    def call(body, place):
        operands, attributes = [[f"v{place}"]], {"body": {"body": body}}
        return {"op": "call", "name": "", "operands": operands, "attributes": attributes, "outputs": [f"v{place + 1}"]}

    def change(document):
        part = {"inputs": ["v0"], "variables": document["variables"][:1]}
        document["bodies"] = [part | {"outputs": ["v0"], "nodes": []}]
        for level in range(depth):
            document["bodies"].append(part | {"outputs": [f"v{fan}"], "nodes": [call(level, n) for n in range(fan)]})
        document["nodes"] = [call(depth, 0)]

    graph = uf.Graph()
    (-graph.placeholder("v0", "float32", ())).rename("v1")
    return edited_ufz(folder, graph, change)


def nested_loops(folder, depth):
    body = "w0 = Neg(v0)"
    for n in range(depth):
        inner = f"b (int64 i{n}, bool c{n}, float v{n}) => (d{n}, w{n}) {{ d{n} = Less(v{n}, x) {body} }}"
        body = f"w{n + 1} = Loop(k, p, v{n + 1}) <body = {inner}>"
    return write_onnx(folder / "m.onnx", f"g (float x, int64 k, bool p, float v{depth}) => (w{depth}) {{ {body} }}")


def sparse(folder, size):
    model = onnx.load(path := write_onnx(folder / "m.onnx", "g () => (y) { y = Neg(s) }"))
    values, indices = onnx.numpy_helper.from_array(np.float32([1]), "s"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [size]))
    onnx.save(model, path)
    return path


def splat(folder, size):
    return graph_def(folder, text.stored("c", "DT_FLOAT", [size], "float_val: 1"), node("y", "Neg", "c"))


def filled_variable(folder, size):
    variable = node("v", "VariableV2", dtype=FLOAT, shape=text.shape(size))
    fill = const("size", np.int64([size])), const("one", 1.0), node("fill", "Fill", "size", "one")
    return graph_def(folder, variable, *fill, node("v/Assign", "Assign", "v", "fill"), node("y", "Neg", "v"))


def folded(folder, size):
    nodes = "big = ConstantOfShape(size) top = ReduceMax(big) axes = Cast<to = 7>(top) y = ReduceSum(x, axes)"
    return write_onnx(folder / "m.onnx", f"g (float[2] x) => (y) {{ {nodes} }}", size=np.int64([size]))


def folded_loop(folder, trips):
    body = "b (int64 i, bool c, float[1] v) => (d, w) { d = Less(v, one) w = Abs(v) }"
    nodes = f"last = Loop(trips, p, zero) <body = {body}> axes = Cast<to = 7>(last) y = ReduceSum(x, axes)"
    stored = {"trips": np.int64(trips), "p": np.array(True), "zero": np.float32([0]), "one": np.float32([1])}
    return write_onnx(folder / "m.onnx", f"g (float[2] x) => (y) {{ {nodes} }}", **stored)


def squared_size(folder, times):
    squares = " ".join(f"v{n + 1} = Mul(v{n}, v{n})" for n in range(times))
    return write_onnx(folder / "m.onnx", f"g (float[n] x) => (v{times}) {{ v0 = Shape(x) {squares} }}")


def many_diagonals(folder, count):
    settings = const("band", [0, count]), const("size", 3), const("zero", 0.0)
    diagonals = node("y", "MatrixDiagV3", "x", "band", "size", "size", "zero")
    return graph_def(folder, placeholder("x", FLOAT, None, 3), *settings, diagonals)


def many_results(folder, count):
    return graph_def(
        folder, placeholder("x", FLOAT, None), const("axis", 0), node("y", "Split", "axis", "x", num_split=count)
    )


def packed(folder, name, member):
    """Its directory declares almost 4 GB."""
    content = bytearray(fuzz_seeds.zipped({member: bytes(99)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 2**32 - 2)
    (folder / name).write_bytes(content)
    return folder / name


def shared_tables(folder, count):
    """Each of `count` nodes is the same, with `count` times one property, that has `count` times one array."""
    builder = fuzz_seeds.flat_files.flatbuffers.Builder()
    builder.StartObject(0)
    table = builder.EndObject()
    for slot in (4, 4, 2):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(table)
        vector = builder.EndVector()
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        table = builder.EndObject()
    builder.Finish(table)
    (folder / "m.fb").write_bytes(builder.Output())
    return folder / "m.fb"


def lite_calls(folder, depth, fan):
    m = lite_files.Model()
    for level in range(depth):
        x = m.input((1,))
        for _ in range(fan):
            x = m.op("STABLEHLO_COMPOSITE", [x], None, "StableHLOComposite", decomposition_subgraph_index=level + 1)
        m.give(x).subgraph()
    return m.give(m.op("NEG", [m.input((1,))])).save(folder / "m.tflite")


def lite_zeros(folder, is_sparse):
    m, shape = lite_files.Model(), (4, 2**31 - 1)
    stored = {"sparsity": lite_files.sparse_rows(np.zeros((4, 1)))} if is_sparse else {"is_variable": True}
    return m.give(m.op("NEG", [m.tensor(shape, **stored)])).save(folder / "m.tflite")


BOMBS = [
    (limits.NODES, lite_calls, (40, 2)),
    (limits.DEPTH, lite_calls, (110, 1)),
    (limits.BYTES, lite_zeros, (False,)),
    (limits.BYTES, lite_zeros, (True,)),
    (limits.NODES, onnx_calls, (40, 2)),
    (limits.NODES, tensorflow_calls, (30, 2)),
    (limits.NODES, ufz_calls, (40, 2)),
    (limits.NODES, nested_loops, (24,)),
    (limits.NODES, folded_loop, (2**62,)),
    (limits.NODES, squared_size, (40,)),
    (limits.NODES, many_diagonals, (2**30,)),
    (limits.NODES, many_results, (2**31 - 1,)),
    (limits.DEPTH, onnx_calls, (2000, 1)),
    (limits.DEPTH, tensorflow_calls, (110, 1)),
    (limits.BYTES, sparse, (2**33,)),
    (limits.BYTES, splat, (2**33,)),
    (limits.BYTES, filled_variable, (2**33,)),
    (limits.BYTES, folded, (2**33,)),
    (limits.BYTES, packed, ("m.sdz", "m.sdnb")),
    (limits.BYTES, packed, ("m.ufz", "ufz.json")),
    (limits.BYTES, shared_tables, (1000,)),
]


@pytest.mark.parametrize(("limit", "write", "arguments"), BOMBS, ids=lambda item: getattr(item, "__name__", ""))
def test_a_small_file_that_asks_for_too_much_is_refused(limit, write, arguments, tmp_path):
    path = write(tmp_path, *arguments)
    with pytest.raises(uf.ModelFileError, match=rf"{path.name}.*if you trust the file.*{limit}"):
        uf.load(path)


@pytest.mark.parametrize(
    ("limit", "low", "write", "arguments"),
    [
        (limits.NODES, 60, onnx_calls, (5, 2)),
        (limits.NODES, 60, tensorflow_calls, (5, 2)),
        (limits.DEPTH, 4, onnx_calls, (70, 1)),
        (limits.DEPTH, 4, tensorflow_calls, (40, 1)),
        (limits.DEPTH, 4, ufz_calls, (9, 1)),
        (limits.DEPTH, 3, nested_loops, (4,)),
        *((limits.BYTES, 10**5, write, (10**5,)) for write in (sparse, splat, filled_variable, folded)),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_the_variable_that_a_refusal_names_decides(limit, low, write, arguments, tmp_path, monkeypatch):
    path = write(tmp_path, *arguments)
    assert uf.load(path).outputs
    monkeypatch.setenv(limit, str(low))
    with pytest.raises(uf.ModelFileError, match=f"{limit} to more than {low}$"):
        uf.load(path)
    monkeypatch.setenv(limit, "lots")
    with pytest.raises(uf.ModelFileError, match=f"{limit} to be a whole number"):
        uf.load(path)


def test_a_large_file_may_grow_in_proportion_and_a_program_is_not_limited(tmp_path, monkeypatch):
    for limit in (limits.BYTES, limits.DEPTH):
        monkeypatch.setenv(limit, "0")
    graph = uf.Graph()
    w = graph.parameter("w", np.random.default_rng(0).random(10**4))
    ops.cond(graph.placeholder("p", "bool", ()), lambda: w, lambda: -w)
    content = fuzz_seeds.saved(graph, tmp_path / "m.fb", outputs=[w * 2])
    (path := tmp_path / "m.sdz").write_bytes(fuzz_seeds.zipped(fuzz_seeds.sharded(content), zipfile.ZIP_DEFLATED))
    assert uf.load(path)["w"].value.tolist() == w.value.tolist()


def test_a_node_that_is_translated_when_it_runs_is_limited_too(tmp_path, monkeypatch):
    model = f"""{HEADER} g (float[2] x, int64[1] axes) => (y) {{ y = local.F(x, axes) }}
        <domain: "local", opset_import: ["" : 21]> F (a, b) => (d) {{ c = Neg(a) d = ReduceSum(c, b) }}"""
    graph = uf.load(write_onnx(tmp_path / "m.onnx", model))
    monkeypatch.setenv(limits.NODES, "0")
    with pytest.raises(uf.UnfreezeError, match=limits.NODES):
        graph.run({"x": [1, 2], "axes": [0]})


def test_a_model_in_memory_is_limited_too(tmp_path):
    with pytest.raises(uf.ModelFileError, match=limits.NODES):
        uf.onnx.from_model(onnx.load(onnx_calls(tmp_path, 40, 2)))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_a_zip_that_understates_its_size_is_not_unpacked(method, tmp_path):
    content = bytearray(fuzz_seeds.zipped({"m.sdnb": bytes(2**24)}, method))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 100)
    (path := tmp_path / "m.sdz").write_bytes(content)
    with pytest.raises(uf.ModelFileError, match="damaged"):
        uf.load(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.pbtxt", b'node { attr { key: "f" value { ' + b'func { attr { key: "f" value { ' * 3000),
        ("m.ufz", fuzz_seeds.zipped({"ufz.json": b"[" * 10**6})),
    ],
    ids=["text", "json"],
)
def test_text_that_nests_without_end(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(uf.ModelFileError, match=f"{name}.*nests more deeply"):
        uf.load(tmp_path / name)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_result_beyond_all_memory_is_an_error_of_ours(engine, tmp_path):
    text = "g (float x) => (y) { big = Expand(x, size) y = Exp(big) }"
    graph = uf.load(write_onnx(tmp_path / "m.onnx", text, size=np.int64([2**24, 2**24])))
    with pytest.raises(uf.UnfreezeError, match="memory"):
        graph.run({"x": 1}, engine=engine)


_events = []
sys.addaudithook(lambda event, arguments: _events and _events[-1].append((event, arguments)))


@pytest.fixture
def watched():
    """Loads a file, and gives the graph or the error, the paths that were opened, and all other audit events."""

    def load(path):
        _events.append(seen := [])
        try:
            result = uf.load(path)
        except uf.ModelFileError as error:
            result = error
        finally:
            _events.pop()
        opened = {os.path.realpath(arguments[0]) for event, arguments in seen if event == "open"}
        return result, opened, {event for event, _ in seen}

    return load


@pytest.mark.parametrize("kind", [kind for kind in fuzz_seeds.SEEDS if kind != "array"])
def test_loading_opens_only_the_models_files_and_runs_nothing(kind, tmp_path, watched):
    write_files(tmp_path, (seed := fuzz_seeds.SEEDS[kind](tmp_path)).files)
    uf.load(tmp_path / seed.entry)  # the first load imports modules
    graph, opened, events = watched(tmp_path / seed.entry)
    assert isinstance(graph, uf.Graph)
    assert opened == {os.path.realpath(tmp_path / name) for name in seed.files}
    forbidden = ("exec", "compile", "import", "pickle", "marshal", "subprocess", "socket", "ctypes", "os.system")
    assert not [event for event in events if event.startswith(forbidden)]


@posix
@pytest.mark.parametrize("kind", ["onnx-external", "saved-model", "sdnb"])
@pytest.mark.parametrize("way", ["link", "pipe", "folder"])
def test_no_part_of_a_model_may_be_a_link_out_of_its_folder_or_a_pipe(kind, way, tmp_path, watched):
    (folder := tmp_path / "model").mkdir()
    write_files(folder, (seed := fuzz_seeds.SEEDS[kind](folder)).files)
    for name in seed.files.keys() - {seed.entry, "saved_model.pb"}:
        outside = (folder / name).rename(tmp_path / "outside")
        {"link": lambda part, outside=outside: part.symlink_to(outside), "pipe": os.mkfifo, "folder": os.mkdir}[way](
            folder / name
        )
        error, opened, _ = watched(folder / seed.entry)
        assert ("inside the model's folder" if way == "link" else "a folder, a pipe or a device") in str(error)
        assert opened.isdisjoint({str(outside), str(folder / name)})
        (os.rmdir if way == "folder" else os.unlink)(folder / name)
        outside.rename(folder / name)


@posix
@pytest.mark.parametrize("store", ["blobs/{number}", "elsewhere/{name}"])
def test_a_saved_model_made_of_links_opens(store, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for number, name in enumerate(fuzz_seeds.saved_model(folder).files):
        os.renames(folder / name, real := tmp_path / store.format(number=number, name=name))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(real)
    assert uf.load(folder).run({"x": [[1, 1]]})["y"].tolist() == [[14, 26]]


@posix
@pytest.mark.parametrize("read", [uf.load, uf.nd4j.read_array])
def test_a_pipe_is_refused_and_not_waited_for(read, tmp_path):
    os.mkfifo(tmp_path / "m")
    with pytest.raises(uf.ModelFileError, match="'m' is a pipe or a device"):
        read(tmp_path / "m")


def test_the_names_in_a_zip_are_never_paths(tmp_path, watched):
    (folder := tmp_path / "model").mkdir()
    shards = fuzz_seeds.sharded(fuzz_seeds.saved(fuzz_seeds.network(), folder / "m.fb"))
    (folder / "m.sdz").write_bytes(fuzz_seeds.zipped({f"../{name}": shard for name, shard in shards.items()}))
    uf.load(folder / "m.sdz")
    graph, opened, _ = watched(folder / "m.sdz")
    assert isinstance(graph, uf.Graph)
    assert (opened, os.listdir(tmp_path)) == ({os.path.realpath(folder / "m.sdz")}, ["model"])


@pytest.mark.parametrize("op", ["ReadFile", "WriteFile", "InitializeTableFromTextFileV2", "PyFunc", "EagerPyFunc"])
def test_ops_that_would_touch_assets_or_call_python_are_refused(op, tmp_path, watched):
    (asset := tmp_path / "vocabulary.txt").write_text("word")
    (folder := tmp_path / "model").mkdir()
    parts = const("asset", str(asset)), node("y", op, "asset")
    fuzz_seeds.write(folder, parts, [fuzz_seeds.signature("serving_default", {}, {"y": "y:0"})])
    error, opened, _ = watched(folder)
    assert error.ops == (op,)
    assert str(asset) not in opened


def _saved_loop(suffix):
    def write(folder):
        graph = uf.Graph()
        x = graph.placeholder("x", "float32", ())
        graph.save(folder / f"m{suffix}", ops.while_loop(lambda v: v > 0, lambda v: (v - 1,), (x,))[0].rename("y"))
        return folder / f"m{suffix}"

    return write


def _frame(folder):
    loop = text.frame("loop", {"v": ("x", "less")}, "more", [("zero", "zero"), ("one", "one")])
    steps = node("more", "Greater", "loop/v", "loop/zero"), node("less", "Sub", "loop/v/now", "loop/one")
    stored = const("zero", 0.0), const("one", 1.0)
    return graph_def(folder, placeholder("x", FLOAT), *stored, loop, *steps, node("y", "Identity", "loop/v/last"))


def _functional(folder):
    return graph_def(
        folder,
        *(placeholder("x", FLOAT), node("y", "While", "x", cond=func("more"), body=func("less"))),
        function("more", "v", ["r:z:0"], const("c", 0.0), node("r", "Greater", "v", "c:output:0")),
        function("less", "v", ["r:z:0"], const("c", 1.0), node("r", "Sub", "v", "c:output:0")),
    )


LOOPS = {suffix: _saved_loop(suffix) for suffix in (".onnx", ".fb", ".ufz")} | {"frame": _frame, "While": _functional}
"""Each counts `x` down to 0, which from infinity never ends."""


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", LOOPS)
def test_a_loop_from_a_file_can_be_given_a_limit(kind, engine, tmp_path, monkeypatch):
    graph = uf.load(LOOPS[kind](tmp_path))
    monkeypatch.setenv(limits.ITERATIONS, "5")
    assert graph.run({"x": 5}, engine=engine)["y"] == 0
    for start in (6, np.inf):
        with pytest.raises(uf.OpError, match=f"within 5 iterations, as {limits.ITERATIONS}"):
            graph.run({"x": start}, engine=engine)


@pytest.mark.parametrize("suffix", [".onnx", ".ufz"])
def test_a_loop_keeps_its_own_limit_in_a_file(suffix, tmp_path):
    graph = uf.Graph()
    (y,) = ops.while_loop(
        lambda v: v > 0, lambda v: (v - 1,), (graph.placeholder("x", "float32", ()),), max_iterations=3
    )
    graph.save(path := tmp_path / f"m{suffix}", y.rename("y"))
    assert uf.load(path).run({"x": 3})["y"] == 0
    with pytest.raises(uf.OpError):
        uf.load(path).run({"x": 4})


def interrupted(task):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            task()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@posix
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", LOOPS)
def test_ctrl_c_ends_an_endless_loop_and_the_graph_still_works(kind, engine, tmp_path):
    graph = uf.load(LOOPS[kind](tmp_path))
    assert graph.run({"x": 2}, engine=engine)["y"] == 0
    interrupted(lambda: graph.run({"x": np.inf}, engine=engine))
    assert graph.run({"x": 2}, engine=engine)["y"] == 0


@posix
@pytest.mark.parametrize("engine", ENGINES)
def test_ctrl_c_and_the_limit_end_a_counted_loop(engine, tmp_path, monkeypatch):
    """The compiled engine runs this one in generated code. To its end it would take hours."""
    body = "b (int64 i, bool c, float[2000000] v) => (d, w) { d = Identity(c) w = Tanh(v) }"
    model = f'g (int64 n, float[2000000] x) => (y) {{ y = Loop(n, "", x) <body = {body}> }}'
    graph, x = uf.load(write_onnx(tmp_path / "m.onnx", model)), np.ones(2000000, np.float32)
    graph.run({"n": 3, "x": x}, engine=engine)
    interrupted(lambda: graph.run({"n": 4 * 10**6, "x": x}, engine=engine))
    monkeypatch.setenv(limits.ITERATIONS, "5")
    with pytest.raises(uf.OpError, match="within 5 iterations"):
        graph.run({"n": 6, "x": x}, engine=engine)
