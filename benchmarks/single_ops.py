"""Times models of one ONNX node beside ONNX Runtime, in turns. They are ops that the large workloads leave out."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from measuring import median_seconds
from onnx import helper, numpy_helper

import unfreeze as uf

random = np.random.default_rng(0)


def floats(*shape):
    return random.random(shape, np.float32)


def boxes(count):
    corners = floats(1, count, 2) * 600
    return np.concatenate([corners, corners + 20 + floats(1, count, 2) * 80], 2)


SUPPRESSION = [np.int64([100]), np.float32([0.5]), np.float32([0.25])]
# The op, its fed operands, its stored operands and its attributes.
CASES = {
    "the best 300 of 672,000 scores": ("TopK", [floats(1, 672_000)], [np.int64([300])], {}),
    "the best 2 of 16 in 2,000 rows": ("TopK", [floats(2000, 16)], [np.int64([2])], {}),
    "suppression of 4,000 boxes in 10 classes": (
        "NonMaxSuppression",
        [boxes(4000), floats(1, 10, 4000) ** 8],
        SUPPRESSION,
        {},
    ),
    "running sums along 400 rows of 256": ("CumSum", [floats(400, 256)], [np.array(1)], {}),
    "transpose of 1024x1024": ("Transpose", [floats(1024, 1024)], [], {}),
    "sine of 100,000": ("Sin", [floats(100_000)], [], {}),
    "Mish of 100,000": ("Mish", [floats(100_000)], [], {}),
    "300x300 gathered by element": (
        "GatherElements",
        [floats(300, 300), random.integers(300, size=(300, 300))],
        [],
        {"axis": 1},
    ),
    "64x100 tiled 8x8 times": ("Tile", [floats(64, 100)], [np.int64([8, 8])], {}),
}


def saved(path, op, fed, stored, attributes):
    """Gives the feeds."""
    feeds, outputs = {f"x{n}": array for n, array in enumerate(fed)}, ["y", "places"][: 1 + (op == "TopK")]
    weights = [numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(stored)]
    node = helper.make_node(op, [*feeds, *(weight.name for weight in weights)], outputs, **attributes)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    graph = helper.make_graph([node], op, inputs, list(map(helper.make_empty_tensor_value_info, outputs)), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return feeds


def compared(path, feeds):
    graph, peer = uf.load(path), onnxruntime.InferenceSession(path)
    calls = lambda: graph.run(feeds, engine="compiled"), lambda: peer.run(None, feeds)
    np.testing.assert_allclose(calls[0]()["y"], calls[1]()[0], rtol=1e-4, atol=1e-6)
    rounds = np.array([[median_seconds(call, 0.1) for call in calls] for _ in range(5)])
    ours, theirs = 1e6 * np.median(rounds, 0)
    return f"{ours:.0f} µs | {theirs:.0f} µs | {np.median(rounds[:, 1] / rounds[:, 0]):.2f}x"


if __name__ == "__main__":
    print("| op | our time | ONNX Runtime's | our speed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, case) in enumerate(CASES.items()):
            path = Path(folder, f"{number}.onnx")
            print(f"| {name} | {compared(path, saved(path, *case))} |", flush=True)
