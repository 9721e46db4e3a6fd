"""Runs real ONNX models on the compiled engine, and prints a table of how they agree with ONNX Runtime and PyTorch.

Needs the extra `benchmark` and `timm`, and downloads about 1 GB. Exits with 1 if a model fails.
"""

import argparse
import hashlib
import re
import subprocess
import sys
import traceback
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import unfreeze as uf

TOLERANCE = 1e-3
HUB_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
)
COLUMNS = ("model", "ONNX nodes", "outputs", "input gradients", "weight gradients", "weights compared", "run by NumPy")


def norm(array):
    return float(np.linalg.norm(array.astype(np.float64).ravel()))


def worst_error(pairs, floor_share=0.0):
    """The largest `|got - want| / |want|`, where `|want|` counts as at least `floor_share` of its median."""
    pairs = list(pairs)
    if any(got.shape != want.shape or got.dtype != want.dtype for got, want in pairs):
        return np.inf
    floor = floor_share * np.median([norm(want) for _, want in pairs])
    return float(np.max([norm(got - want) / max(norm(want), floor) for got, want in pairs]))


def compare_outputs(path, graph, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    want = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)
    got = graph.run(feeds, engine="compiled").values()
    fallbacks = Counter(node.split()[0] for node in graph.explain(feeds).fallbacks)
    kinds = ", ".join(f"{count} `{op}`" for op, count in fallbacks.most_common())
    return {
        "ONNX nodes": len(onnx.load(path, load_external_data=False).graph.node),
        "outputs": worst_error(zip(got, want, strict=True)),
        "run by NumPy": kinds or "0",
    }


def light(source, folder):
    """Their weights are all one number, so that any softmax comes out even. What goes into it is compared too."""
    model = onnx.load(source)
    logits = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in logits)
    onnx.save(model, path := folder / source.name)
    graph, random = uf.load(path), np.random.default_rng(0)
    feeds = {x.name: random.standard_normal(x.shape, np.float32) for x in graph.inputs}
    return compare_outputs(path, graph, feeds)


def piper():
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 24))
    noiseless = np.array([0, 1, 0], np.float32)
    return compare_outputs(
        path, uf.load(path), {"input": phonemes, "input_lengths": np.array([24]), "scales": noiseless}
    )


def fingerprint(array):
    return np.squeeze(array).shape, hashlib.sha256(array.tobytes()).digest()


def paired_weight_gradients(weights, gradients, recorded):
    """Exporters rename, transpose and merge weights, so they are matched by value and equal ones are added up."""
    want, got = defaultdict(int), defaultdict(int)
    for name, value in recorded["weight"].items():
        want[fingerprint(value)] += np.squeeze(recorded["weight_gradient"][name])
    named = {fingerprint(weight.value) for weight in weights if weight.name in recorded["weight"]}
    for weight in weights:
        if weight.name not in recorded["weight"] and fingerprint(weight.value) in named:
            continue  # a folded piece of one weight can equal another, as DINOv2's first position does its class token
        for orient in (np.asarray, np.transpose):
            if (key := fingerprint(orient(weight.value))) in want:
                got[key] += np.squeeze(orient(gradients[weight.name]))
                break
    return [(got[key], want[key]) for key in got], len(want)


def hub_model(repository, exporter, folder):
    place = folder / repository.split("/")[1]
    if not (place / "pytorch.npz").exists():
        command = [sys.executable, Path(__file__).with_name("hub_exports.py"), folder, repository]
        subprocess.run(command, check=True, stdout=sys.stderr)
    recorded = defaultdict(dict)
    with np.load(place / "pytorch.npz") as arrays:
        for key, array in arrays.items():
            kind, name = key.split()
            recorded[kind][name] = array
    graph, feeds = uf.load(path := place / f"{exporter}.onnx"), recorded["feed"]
    row, weights, of_inputs = compare_outputs(path, graph, feeds), graph.unfreeze(), recorded["input_gradient"]
    cotangents = list(recorded["cotangent"].values())
    gradients = graph.gradients(feeds, graph.outputs, [*of_inputs, *weights], cotangents, "compiled")
    if of_inputs:
        row["input gradients"] = worst_error((gradients[name], want) for name, want in of_inputs.items())
    pairs, count = paired_weight_gradients(weights, gradients, recorded)
    error = worst_error(pairs, floor_share=1e-2)  # some gradients, such as a key bias's, are rounding noise alone
    return row | {"weight gradients": error, "weights compared": f"{len(pairs)} of {count}"}


def comparisons(folder):
    for source in sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx")):
        yield source.stem, partial(light, source, folder)
    yield "Piper en_US-ljspeech-medium", piper
    for repository in HUB_MODELS:
        for exporter in ("torchscript", "dynamo"):
            yield f"{repository}, {exporter}", partial(hub_model, repository, exporter, folder)


def cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0e}" if value <= TOLERANCE else f"**{value:.0e}**"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where exported models are kept between runs")
    parser.add_argument("-k", default="", help="only models whose name matches this regular expression")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    passed = True
    for name, compare in comparisons(args.folder):
        if re.search(args.k, name):
            try:
                row = {"model": name, **compare()}
            except Exception:
                traceback.print_exc()
                row = {"model": name, "outputs": np.nan}
            passed &= all(value <= TOLERANCE for value in row.values() if isinstance(value, float))
            print(f"| {' | '.join(cell(row.get(column, '')) for column in COLUMNS)} |", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
