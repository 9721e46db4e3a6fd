"""Memory of long attention and of large weights, and the time of Jacobians. Each case has a process of its own."""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import peak_megabytes


def best_seconds(work, calls):
    times = []
    for _ in range(calls + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def attention(length, trains):
    import unfreeze as uf

    graph, random = uf.Graph(), np.random.default_rng(0)
    x = graph.placeholder("x", "float32", ("batch", 4, "length", 64))
    q, k, v = (x @ graph.parameter(name, random.standard_normal((64, 64), np.float32) / 8) for name in "qkv")
    loss = uf.ops.mean(uf.ops.square(uf.ops.attention(q, k, v)))
    feeds, trainer = {x: random.standard_normal((1, 4, length, 64), np.float32)}, uf.Trainer(loss, uf.optim.AdamW())
    seconds = best_seconds(lambda: trainer.step(feeds) if trains else graph.run(feeds, loss), 1)
    return f"{peak_megabytes():.0f} MB, {seconds:.2f} s"


def save_gigabyte(folder):
    """Once in one file, and once with the weights beside it."""
    import onnx
    from onnx import helper

    weight = np.random.default_rng(0).standard_normal((4096, 4096), np.float32) / 64
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(15)]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ("batch", 4096))] for name in ("x0", "x15")]
    model = helper.make_model(helper.make_graph(nodes, "layers", *ends), opset_imports=[helper.make_opsetid("", 17)])
    for number in range(15):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    onnx.save(model, folder / "one.onnx")
    onnx.save(model, folder / "two.onnx", save_as_external_data=True, location="two.data")


def gigabyte(path, trains):
    import unfreeze as uf

    graph, feeds = uf.load(path), {"x0": np.ones((8, 4096), np.float32)}
    if trains:
        graph.unfreeze()
        uf.Trainer(uf.ops.mean(uf.ops.square(graph.outputs[0])), uf.optim.AdamW()).step(feeds)
    else:
        graph.run(feeds)
    return f"{peak_megabytes() / 1000:.2f} GB"


def derivatives(order):
    import unfreeze as uf

    graph, random = uf.Graph(), np.random.default_rng(0)
    y = x = graph.placeholder("x", "float32", (8,))
    for number, shape in enumerate([(8, 64), (64, 64), (64, 4)]):
        y = uf.ops.tanh(y @ graph.parameter(f"w{number}", random.standard_normal(shape, np.float32) / 8))
    y, feeds = y if order == 1 else uf.grad(y, x), {x: np.ones(8, np.float32)}
    forms = uf.jacobian(y, x), uf.ops.stack([uf.grad(y[row], x) for row in range(y.shape[0])])
    ours, stacked = (best_seconds(lambda form=form: graph.run(feeds, form, "compiled"), 2000) for form in forms)
    return f"{1e6 * ours:.0f} µs; stacked `uf.grad` calls take {1e6 * stacked:.0f}"


def main():
    wanted = sys.argv[1] if sys.argv[1:] else ""
    print("| case | result |\n|---|---|")
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        folder = Path(name)
        cases = {
            f"attention over {length:,} tokens with 4 heads, {job}": (attention, (length, job == "trained"))
            for job in ("run", "trained")
            for length in (5120, 10240)
        }
        cases |= {
            "Jacobian of an 8-64-64-4 MLP": (derivatives, (1,)),
            "Hessian, as the Jacobian of its gradient": (derivatives, (2,)),
            "1 GB of weights in one file, run": (gigabyte, (folder / "one.onnx", False)),
            "1 GB of weights as external data, run": (gigabyte, (folder / "two.onnx", False)),
            "1 GB of weights as external data, AdamW step": (gigabyte, (folder / "two.onnx", True)),
        }
        for title, (case, arguments) in cases.items():
            if wanted in title:
                if case is gigabyte and not (folder / "two.onnx").exists():
                    pool.apply(save_gigabyte, (folder,))
                print(f"| {title} | {pool.apply(case, arguments)} |", flush=True)


if __name__ == "__main__":
    main()
