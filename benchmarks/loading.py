"""Measures the time and the peak memory, beyond the imports, of loading a GraphDef and of loading and saving ONNX.

It needs Linux.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import unfreeze as uf
from unfreeze._util.wire import varint
from unfreeze.formats.tensorflow import reader, schemas  # noqa: F401  # the imports are not part of the measure

LIMIT, ONNX_LIMIT = 2.5, 1.3
FLOAT = schemas.DATA_TYPES.index("FLOAT")


def write(path, megabytes, layers):
    width = int((megabytes * 1e6 / 4 / layers) ** 0.5)
    graph, random = schemas.Graph(), np.random.default_rng(0)
    graph.versions.producer = 1000
    x = graph.node.add(name="x", op="Placeholder")
    x.attr["dtype"].type = FLOAT
    for size in (-1, width):
        x.attr["shape"].shape.dim.add(size=size)
    for layer in range(layers):
        weight = graph.node.add(name=f"weight{layer}", op="Const").attr["value"].tensor
        weight.dtype, weight.tensor_content = FLOAT, random.standard_normal((width, width), np.float32).tobytes()
        for _ in range(2):
            weight.tensor_shape.dim.add(size=width)
        graph.node.add(name=f"product{layer}", op="MatMul", input=[x.name, f"weight{layer}"])
        x = graph.node.add(name=f"layer{layer}", op="Relu", input=[f"product{layer}"])
    path.write_bytes(graph.SerializeToString())


def write_onnx(path, megabytes, storage, layers=25):
    width, nodes, weights = int((megabytes * 1e6 / 4 / layers) ** 0.5), [], []
    content = np.random.default_rng(0).random((width, width), np.float32).tobytes()
    for layer in range(layers):
        tensor = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=(width, width))
        field = tensor.FLOAT_DATA_FIELD_NUMBER if storage == "float_data" else tensor.RAW_DATA_FIELD_NUMBER
        tensor.MergeFromString(varint(field << 3 | 2) + varint(len(content)) + content)
        if storage == "Constant nodes":
            nodes.append(onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            weights.append(tensor)
        nodes.append(onnx.helper.make_node("MatMul", [f"x{layer}", tensor.name], [f"x{layer + 1}"]))
    ends = ([onnx.helper.make_tensor_value_info(f"x{end}", tensor.FLOAT, (1, width))] for end in (0, layers))
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "chain", *ends, weights))
    onnx.save(model, path, save_as_external_data=storage == "external data")


def measure_onnx(path, external):
    before, start = memory("VmRSS"), time.perf_counter()
    uf.load(path).save(path.with_name("saved.onnx"), external_data=external)
    return time.perf_counter() - start, memory("VmHWM") - before


def onnx_ratios(megabytes):
    for storage in ("raw_data", "float_data", "Constant nodes", "external data"):
        with tempfile.TemporaryDirectory() as folder:
            write_onnx(path := Path(folder) / "model.onnx", megabytes, storage)
            size = sum(file.stat().st_size for file in path.parent.iterdir())
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                seconds, peak = fresh.apply(measure_onnx, [path, storage == "external data"])
        print(f"| ONNX, {storage} | {size / 1e6:.0f} MB | {seconds:.2f} s | {peak / 1e6:.0f} MB | {peak / size:.2f} |")
        yield peak / size


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(path):
    before, start = memory("VmRSS"), time.perf_counter()
    graph = uf.load(path)
    seconds = time.perf_counter() - start
    assert graph.outputs
    return seconds, memory("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--onnx-megabytes", type=float, default=1000)
    arguments = parser.parse_args()
    megabytes, worst = arguments.megabytes, 0
    print("| weights | file | time | peak memory | times the file |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.pb"
        for layers in (1, 25, 1000):
            write(path, megabytes, layers)
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                seconds, peak = fresh.apply(measure, [path])
            size = path.stat().st_size
            worst = max(worst, peak / size)
            print(f"| {layers} | {size / 1e6:.0f} MB | {seconds:.2f} s | {peak / 1e6:.0f} MB | {peak / size:.2f} |")
    if (ratio := max(onnx_ratios(arguments.onnx_megabytes))) >= ONNX_LIMIT:
        sys.exit(f"expected under {ONNX_LIMIT} times the size of the ONNX file, got {ratio:.2f}")
    if worst >= LIMIT:
        sys.exit(f"expected under {LIMIT} times the size of the file, got {worst:.2f}")


if __name__ == "__main__":
    main()
