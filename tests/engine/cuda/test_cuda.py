"""The CUDA back end against the reference engine: on the emulator, and under `-m gpu` on a real GPU."""

import copy
import gc
import pickle
import sys
import threading

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.engine.cuda.emulator.fixtures import cupy as cupy
from tests.engine.cuda.emulator.fixtures import machine as machine
from tests.engine.differential import narrow_layers
from tests.support.helpers import assert_matches, normal, run_in_onnxruntime
from tests.support.small_models import residual_network, tokens, transformer
from unfreeze import ops
from unfreeze.engine.cuda import gpu, plan

X, LABELS = normal(12, 6), np.arange(12) % 3
BATCH = {"x": X, "labels": LABELS}


def classifier(**options):
    graph = uf.Graph()
    hidden = ops.tanh(graph.placeholder("x", "float32", ("batch", 6)) @ graph.parameter("v", normal(6, 8)))
    logits = (hidden @ graph.parameter("w", normal(8, 3))).rename("logits")
    loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", ("batch",)))
    return graph, uf.Trainer(loss, uf.optim.Adam(lr=0.05), **options)


def twins():
    return classifier(device="cuda"), classifier(engine="reference")


def assert_same_weights(graph, other, tolerance=1e-4):
    for name, parameter in other.parameters.items():
        assert_matches(graph[name].value, parameter.value, tolerance)


def compare(function, *arrays, shapes=None, device="cuda", tolerance=None):
    """`function` of placeholders, which have these declared `shapes` or else static ones."""
    graph = uf.Graph()
    feeds = {f"x{number}": array for number, array in enumerate(arrays)}
    shapes = shapes or [array.shape for array in arrays]
    outputs = function(*map(graph.placeholder, feeds, [array.dtype for array in arrays], shapes))
    assert graph.explain(feeds, outputs, device=device).fallbacks == ()
    got, want = graph.run(feeds, outputs, device=device), graph.run(feeds, outputs, "reference")
    for name in want:
        assert_matches(got[name], want[name], tolerance)


def test_the_main_job(cupy, tmp_path):
    """Load, unfreeze, add a head, fit on changing sizes, save; ONNX Runtime judges the file."""
    path, graphs, losses = transformer(tmp_path / "model.onnx"), [], []
    batches = [tokens(3, length) | {"labels": np.arange(3)} for length in (5, 9, 5, 5)]
    for options in ({"device": "cuda"}, {"engine": "reference"}):
        graphs.append(graph := uf.load(path))
        graph.unfreeze()
        logits = (ops.mean(graph["hidden"], axis=1) @ graph.parameter("head", normal(32, 3))).rename("logits")
        loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", ("batch",)))
        trainer = uf.Trainer(loss, uf.optim.SGD(lr=0.01, momentum=0.9), clip_norm=1, **options)
        losses.append(trainer.fit(batches, 2, shuffle=False).step_losses)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    graphs[0].save(tmp_path / "tuned.onnx", outputs=["logits"])
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    want = graphs[1].run(batches[1], "logits", "reference")["logits"]
    assert_matches(run_in_onnxruntime(tmp_path / "tuned.onnx", batches[1])[0], want, 1e-4)
    assert_same_weights(*graphs)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("tf32", 2e-2), ("bfloat16", 1e-1)])
def test_a_convolutional_network_has_the_gradients_of_the_reference(cupy, tmp_path, precision, tolerance):
    if precision != "float32" and int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no such tensor cores")
    graph, device = uf.load(residual_network(tmp_path / "model.onnx")), uf.Device("cuda", precision=precision)
    wrt = ["stem_weight", "branch_weight", "branch_bias", "head"]
    graph.unfreeze(*wrt)
    request = {"image": normal(2, 3, 9, 7)}, "logits", wrt, normal(2, 5)
    got, want = graph.gradients(*request, device=device), graph.gradients(*request, "reference")
    for name in wrt:  # by norms, as rounding may move a value across a kink
        assert got[name].dtype == np.float32
        assert np.linalg.norm(got[name] - want[name]) <= tolerance * np.linalg.norm(want[name])


def test_bfloat16_rounds_the_operands_of_products_and_nothing_else(cupy):
    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has no such tensor cores")
    graph, x, w = uf.Graph(), normal(5, 16), normal(16, 8)
    given = graph.placeholder("x", "float32", ("n", 16))
    outputs = [given @ graph.parameter("w", w) + given[:, :8], given @ w + given[:, :8]]
    results = graph.run({"x": x}, outputs, device=uf.Device("cuda", precision="bfloat16"))
    for result in results.values():
        assert_matches(result, x.astype("bfloat16").astype("f") @ w.astype("bfloat16").astype("f") + x[:, :8])


def test_reductions_by_every_layout_of_threads(cupy):
    def reductions(*tensors):
        summed = [ops.sum(x, axis=axis) for x in tensors for axis in (0, 1, None)]
        return [*summed, *(ops.softmax(x, axis=1) for x in tensors), *(ops.max(x, axis=0) for x in tensors)]

    shapes = [(3, 70), (70, 3), (2, 17001), (1031, 33), (1, 1)]
    compare(reductions, *(1 + normal(*shape) for shape in shapes), shapes=[(None, None)] * 5, tolerance=1e-4)


def test_rows_that_are_read_at_other_columns(cupy):
    def mixed(x):
        shares = ops.softmax(x, axis=1)
        centred = ops.tanh(shares[:, ::-1]) - ops.max(shares[:, 1:], axis=1, keepdims=True)
        return [shares, centred, ops.sum(centred[:, ::2] * shares[:, ::2], axis=1)]

    compare(mixed, normal(5, 150))


def test_products_of_every_kind_of_view(cupy):
    def products(x, y, cube):
        heads = ops.transpose(ops.reshape(cube, (2, 6, 2, 3)), (0, 2, 1, 3))
        views = [
            ops.transpose(x) @ x,
            x @ ops.transpose(x),
            x[1:, 2:] @ y[2:],
            x[::2] @ y,
            x[::-1] @ y,
            x[:, ::2] @ y[::2],
        ]
        odd = [
            x[:1] @ y[:, :1],
            ops.broadcast_to(x[:1], (4, 6)) @ y,
            x[:, :0] @ y[:0],
            x[:0] @ y,
            x @ cube,
            cube[:, 1:] @ cube,
        ]
        return [
            *views,
            *odd,
            heads @ ops.transpose(heads, (0, 1, 3, 2)),
            heads[:, :1] @ ops.transpose(heads, (0, 1, 3, 2)),
        ]

    compare(products, normal(5, 6), normal(6, 4), normal(2, 6, 6))
    compare(lambda x, y: [x @ y], normal(5, 6, dtype=np.float64), normal(6, 4, dtype=np.float64))


def test_convolutions_over_several_tiles_and_a_split_depth(cupy):
    compare(lambda x, w: [ops.relu(ops.conv(x, w, padding=1))], normal(1, 2, 12, 12), normal(70, 2, 3, 3))

    def gradient(x, w):
        return [uf.grad(ops.tanh(ops.conv(x, w, padding=1)), w)]

    compare(gradient, normal(1, 5, 1040), 0.1 * normal(3, 5, 3), tolerance=1e-4)


def test_indices_of_64_bits(cupy, monkeypatch):
    monkeypatch.setattr(plan, "NARROW_INDEX_LIMIT", 0)
    (graph, trainer), (other, reference) = twins()
    assert trainer.step(BATCH) == pytest.approx(reference.step(BATCH))
    assert_same_weights(graph, other)


def test_huge_sizes_and_subnormal_numbers_survive(cupy):
    def extremes(x):
        return [x * 0.5, ops.pad(x, [(2**40, 0)])[2**40 - 1 :], ops.size(x) * 2**40]

    graph, x = uf.Graph(), np.float32([1e-40, 1])
    half, padded, size = graph.run(
        {"x": x}, extremes(graph.placeholder("x", "float32", ("n",))), device="cuda"
    ).values()
    assert (half.tolist(), padded.tolist(), size) == ((x / 2).tolist(), [0, *x], 2**41)


def test_the_first_bad_index_is_reported_and_nothing_is_updated(cupy):
    (graph, trainer), (other, reference) = twins()
    for _ in range(3):  # launched, captured and replayed
        with pytest.raises(uf.IndexRangeError, match="77"):
            trainer.step({"x": X, "labels": np.array([0, 77, 10**15, *LABELS[3:]])})
        with pytest.raises(uf.TrainingError, match="the feed for 'x' holds NaN"):
            trainer.step({"x": cupy.asarray(X * np.nan), "labels": LABELS})
        assert trainer.step(BATCH) == pytest.approx(reference.step(BATCH), rel=1e-5)
    assert_same_weights(graph, other)


def test_a_bad_index_reaches_neither_memory_nor_the_host(cupy):
    graph = uf.Graph()
    rows = ops.take(graph.placeholder("x", "float32", ("n", 2)), graph.placeholder("at", "int64", (2,)), axis=0)
    inverse = ops.inv(rows)  # on the host, where what the failed gather left would be an error of its own
    for x, bad in ((normal(3, 2), -(2**60)), (normal(0, 2), 0)):
        with pytest.raises(uf.IndexRangeError, match=str(bad)):
            graph.run({"x": x, "at": [bad, 1]}, inverse, device="cuda")


def test_the_host_always_sees_current_values(cupy, tmp_path):
    (graph, trainer), (other, reference) = twins()

    def saved(graph):
        graph.save(tmp_path / "state.ufz")
        return uf.load(tmp_path / "state.ufz")

    graph.run({"x": X}, "logits", "compiled")  # machine code now holds the addresses of the weights
    for engine in ("compiled", "reference"):
        assert trainer.step(BATCH) == pytest.approx(reference.step(BATCH), rel=1e-5)
        assert_matches(*(item.run({"x": X}, "logits", engine)["logits"] for item in (graph, other)), 1e-4)
    for duplicate in (saved, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))):
        trainer.step(BATCH), reference.step(BATCH)
        resumed = [duplicate(graph), other.copy()]
        for item in resumed:  # which needs the optimiser's state too
            uf.Trainer.from_config(item, "reference").step(BATCH)
        assert_same_weights(*resumed)


def test_what_the_host_writes_reaches_the_device(cupy):
    results = []
    for graph, trainer in twins():
        on_cpu = uf.Trainer(trainer._session.config.losses[0], uf.optim.SGD(lr=0.1), "compiled")
        for _ in range(3):
            trainer.step(BATCH)
            on_cpu.step(BATCH)
            trainer.step(BATCH)
            graph["w"].value = graph["w"].value / 2
        results.append((graph, trainer.evaluate(BATCH)["loss"]))
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-4)
    assert_same_weights(results[0][0], results[1][0])


def test_a_resumed_run_ends_as_an_unbroken_one(cupy, tmp_path):
    path = tmp_path / "run.ufz"
    (whole, unbroken), (_, first), (resumed, second) = (classifier(device="cuda") for _ in range(3))
    unbroken.fit(BATCH, 4, batch_size=4)
    first.fit(BATCH, 2, batch_size=4, callbacks=uf.callbacks.Checkpoint(path))
    second.step(BATCH)  # so that its device is ahead of the host when the checkpoint comes in
    second.fit(BATCH, 4, batch_size=4, resume=path)
    assert_same_weights(resumed, whole, 1e-6)


def test_device_arrays_pass_in_and_out(cupy):
    graph, _ = classifier()
    want = graph.run({"x": X}, "logits", "reference")["logits"]
    for x in (cupy.asarray(X), cupy.asarray(X.T.copy()).transpose(), cupy.asarray(X.astype(np.float64))):
        results = [graph.run({"x": x}, "logits", device="cuda")["logits"] for _ in range(3)]
        assert len({id(result) for result in results}) == 3
        for result in results:
            assert_matches(result.get() if x.dtype == np.float32 else result, want)
    seed = normal(12, 3)
    got = graph.gradients({"x": X}, "logits", "w", cupy.asarray(seed), device="cuda")["w"]
    assert_matches(got.get(), graph.gradients({"x": X}, "logits", "w", seed, "reference")["w"])


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["real"], indirect=True)
def test_pytorch_tensors_pass_in_and_out(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    graph, _ = classifier()
    result = graph.run({"x": torch.from_numpy(X).cuda()}, "logits", device="cuda")["logits"]
    tensor = torch.from_dlpack(result)
    assert tensor.data_ptr() == result.data.ptr
    assert_matches(tensor.cpu().numpy(), graph.run({"x": X}, "logits", "reference")["logits"])


def test_what_has_no_lowering_runs_on_the_host_and_is_shown(cupy):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n",))
    outputs = [ops.sort(x * 2).rename("sorted") + 1, ops.unique(x + 1)[0] * 2, x]
    feeds = {"x": cupy.asarray(X[0])}
    assert any("sort" in node for node in graph.explain(feeds, outputs, device="cuda").fallbacks)
    with uf.profile() as profile:
        got = graph.run(feeds, outputs, device="cuda")
    assert {event.kind for event in profile.events} >= {"loops", "numpy"}
    assert any("sort" in event.nodes[0] for event in profile.events if event.kind == "numpy")
    for name, want in graph.run({"x": X[0]}, outputs, "reference").items():
        assert_matches(got[name].get(), want)


def test_threads_share_a_gpu(cupy):
    graph, _ = classifier()
    ordered, results = ops.sort(graph["logits"]) * 2, {}

    def work(rows):
        results[rows] = [graph.run({"x": X[:rows]}, ordered, device="cuda")[ordered.name] for _ in range(20)]

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (3, 7, 12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in (3, 7, 12):
        want = graph.run({"x": X[:rows]}, ordered, "reference")[ordered.name]
        assert_matches(np.array(results[rows]), np.array([want] * 20))


def test_too_little_memory_is_a_clear_error_that_loses_nothing(cupy):
    graph = uf.Graph()
    x = graph.placeholder("x", "float32", ("n",))
    square = x[:, None] * x
    with pytest.raises(uf.UnfreezeError, match=r"too little memory .* MiB are needed.* smaller batches"):
        graph.run({"x": np.ones(2**20, np.float32)}, square, device="cuda")
    assert_matches(graph.run({"x": X[0]}, square, device="cuda")[square.name], np.outer(X[0], X[0]))


def test_a_step_is_one_graph_and_moves_only_its_batch(machine):
    graph, trainer = classifier(device="cuda")
    for _ in range(2):
        trainer.step(BATCH), trainer.evaluate(BATCH), graph["w"].value
    machine.counts.clear()
    trainer.step(BATCH)
    assert (machine.counts["graph"], machine.counts["kernel"], machine.counts["gemm"]) == (1, 0, 0)
    assert machine.counts["bytes up"] + machine.counts["bytes down"] < X.nbytes + LABELS.nbytes + 8 * 3 * 4


def test_device_arrays_are_not_copied(machine):
    graph, x = classifier()[0], sys.modules["cupy"].asarray(X)
    graph.run({"x": x}, "logits", device="cuda")
    machine.counts.clear()
    graph.run({"x": x}, "logits", device="cuda")
    assert machine.counts["copy"] == 0
    with pytest.raises(uf.FeedError, match="got one on GPU 0"):
        graph.run({"x": x}, "logits", device="cuda:1")


def test_two_gpus_take_turns_with_the_same_parameters(machine):
    graphs = []
    for options in ([{"device": "cuda:0"}, {"device": "cuda:1"}], [{"engine": "reference"}] * 2):
        graph, trainer = classifier()
        trainers = [uf.Trainer(trainer._session.config.losses[0], uf.optim.SGD(lr=0.1), **each) for each in options]
        for trainer in 2 * trainers:
            trainer.step(BATCH)
        graphs.append(graph)
    assert_same_weights(*graphs)


def test_memory_goes_with_the_graph_and_values_outlive_the_trainer(machine):
    classifier(device="cuda")
    gc.collect()
    before = set(machine.allocations)
    (graph, trainer), (other, reference) = twins()
    trainer.step(BATCH), reference.step(BATCH)
    del trainer
    gc.collect()
    assert_same_weights(graph, other)
    del graph
    gc.collect()
    assert set(machine.allocations) <= before


def test_a_device_that_cannot_be_had_is_a_clear_error(machine, monkeypatch):
    graph, _ = classifier()

    def refused(error, message, device="cuda", engine="auto"):
        with pytest.raises(error, match=message):
            graph.run({"x": X}, "logits", engine, device=device)

    monkeypatch.setattr(gpu, "_opened", gpu.Gpu)
    refused(uf.EngineError, "expected device to be 'cpu', 'cuda'", "gpu")
    refused(uf.EngineError, "reference engine runs on the CPU only", engine="reference")
    refused(uf.EngineError, "there is no GPU 2", "cuda:2")
    monkeypatch.setattr(machine, "capability", "75")
    refused(uf.EngineError, "compute capability 8.0", uf.Device("cuda", precision="tf32"))
    monkeypatch.setattr(machine, "gpus", 0)
    refused(uf.EngineError, "no NVIDIA GPU can be used .*nvidia-smi")
    monkeypatch.setitem(sys.modules, "cupy", None)
    refused(uf.MissingExtraError, r"pip install 'unfreeze\[cuda\]'")
    with pytest.raises(uf.EngineError, match="needs the device 'cuda'"):
        uf.Device("cpu", precision="bfloat16")


def test_the_gradient_of_a_large_table_and_a_tall_sum(cupy):
    def gradients(table, ids, cotangent):
        return [*uf.grad(ops.take(table, ids, axis=0), [table], [cotangent]), ops.sum(cotangent, axis=0)]

    compare(gradients, normal(8200, 32), np.arange(1100) % 700 * 11, normal(1100, 32, seed=1))


@pytest.mark.parametrize("seed", range(6))
def test_narrow_layers_run_widened(seed, cupy):
    layers, results = narrow_layers.draw(seed)
    got = layers.graph.run(layers.feeds, [variable for variable, _, _ in results], device="cuda")
    for variable, want, allowed in results:
        assert (np.abs(got[variable.name] - want) <= allowed).all()
