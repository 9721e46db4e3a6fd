"""Inference workloads. A runtime takes a file and a thread count, and gives a function from feeds to all outputs."""

import itertools

import models
import numpy as np


def require_compiled(summary):
    """A scan is listed because Python sets it up once, though its body and its loop are generated code."""
    if others := [node for node in summary.fallbacks if node.split()[0] not in ("scan", "lstm")]:
        raise SystemExit(f"these nodes fell back to NumPy: {others}")


def unfreeze(path, threads):
    import unfreeze as uf

    graph, checked = uf.load(path), []

    def run(feeds):
        if not checked:
            checked.append(require_compiled(graph.explain(feeds)))
        return list(graph.run(feeds, engine="compiled").values())

    return run


def onnxruntime(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path, threads, shapes=None):
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:  # it is fastest with fixed shapes, so it gets them wherever the workload has them
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    # By default it rounds the cache, and with VNNI the activations of 4-bit layers, which these files do not ask for.
    settings |= {"KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds).values())


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def images(batch):
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def sequences(length, batch):
    return {"x": np.random.default_rng(0).standard_normal((length, batch, 128), np.float32)}


def noise(*shape):
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def next_token(cache, length=32):
    past = np.random.default_rng(0).standard_normal((1, cache[1], length, cache[2]), np.float32)
    feeds = {"ids": np.array([[464]]), "mask": np.ones((1, length + 1), np.int64)}
    return feeds | dict.fromkeys(models.past_names(cache), past)


def once(runtime, file, feeds, threads):
    fixed = {"shapes": {name: array.shape for name, array in feeds.items()}} if runtime is openvino else {}
    run = runtime(file(), threads, **fixed)
    return lambda: run(feeds)[0]


def changing_lengths(runtime, threads):
    """Twenty calls, each with another length. No pair of batch and length comes again within 120 calls."""
    run = runtime(models.minilm_file(), threads)
    groups = itertools.cycle([[tokens(2, length) for length in range(8 + start, 128, 6)] for start in range(6)])
    return lambda: np.concatenate([run(feeds)[0][0, -1] for feeds in next(groups)])


def decoding(runtime, file, cache, threads):
    """Thirty-two tokens, one after another, with a key-value cache."""
    run, names = runtime(file(), threads), models.past_names(cache)

    def generate():
        past, token = [np.zeros((1, cache[1], 1, cache[2]), np.float32)] * len(names), 464
        for length in range(2, 34):
            feeds = {"ids": np.array([[token]]), "mask": np.ones((1, length), np.int64)}
            logits, *past = run(feeds | dict(zip(names, past, strict=True)))
            token = logits[0, -1].argmax()
        return logits

    return generate
