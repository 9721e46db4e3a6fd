"""Large products and convolutions with their gradients, and whole workloads, as a share of the measured FMA peak."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from workloads import WORKLOADS

import unfreeze as uf
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, integer
from unfreeze.engine.cpu.runtime import jit

CHAINS, ITERATIONS, ROUNDS = 12, 10_000_000, 9


def fma_loop():
    """A function that does nothing but independent multiply-adds on every thread, and its count of operations."""
    code, lanes, threads = Builder(), target.host().lanes, uf.get_threads()
    memory = Register("ptr", 1, "%memory")
    factor = code.load("float", lanes, memory)
    sums = [code.variable(constant("float", chain, lanes)) for chain in range(CHAINS)]
    with code.loop(integer(0), integer(ITERATIONS)):
        for cell in sums:
            code.store(code.intrinsic("fmuladd", code.load("float", lanes, cell), factor, factor), cell)
    for chain, cell in enumerate(sums, 1):
        code.store(code.load("float", lanes, cell), code.address("float", memory, integer(chain * lanes)))
    header = 'define void @entry(ptr %memory) "min-legal-vector-width"="512" {'
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        jit.address_of("\n".join([header, code.text(), "ret void\n}", *code.declarations]))
    )
    workers, arrays = ThreadPoolExecutor(threads), np.full((threads, (CHAINS + 1) * lanes), 0.5, np.float32)
    return lambda: list(
        workers.map(loop, [row.ctypes.data for row in arrays])
    ), 2 * CHAINS * ITERATIONS * lanes * threads


def passes(name, op, x_shape, w_shape, terms):
    random, graph = np.random.default_rng(0), uf.Graph()
    x, w = (
        graph.parameter(n, random.standard_normal(shape, np.float32))
        for n, shape in zip("xw", (x_shape, w_shape), strict=True)
    )
    y = op(x, w)
    by_x, by_w = uf.grad(y, [x, w], [graph.parameter("g", random.standard_normal(y.shape, np.float32))])
    for part, output in (("forward", y), ("input's gradient", by_x), ("weight's gradient", by_w)):
        yield (
            f"{name}, {part}",
            lambda output=output: graph.run({}, output, "compiled"),
            2 * terms * int(np.prod(y.shape)),
        )


def whole(name):
    """Only the operations of products count, and of Winograd's only those that it makes."""
    work = WORKLOADS[name].contenders["unfreeze"](uf.get_threads())
    with uf.profile() as profile:
        work()
    return name, work, sum(event.operations for event in profile.events)


def cases():
    yield from passes("matmul 2048x1536x1536", uf.ops.matmul, (2048, 1536), (1536, 1536), 1536)
    yield from passes(
        "conv 3x3, 8x256x28x28", lambda x, w: uf.ops.conv(x, w, padding=1), (8, 256, 28, 28), (256, 256, 3, 3), 256 * 9
    )
    left_out = ("new lengths", "3-vectors", "narrow")
    yield from (whole(name) for name in WORKLOADS if not any(words in name for words in left_out))


def rate(work, operations):
    work()
    start = time.perf_counter()
    work()
    return operations / (time.perf_counter() - start) / 1e9


def main():
    """The peak is measured again between the calls of each case, as a shared machine's changes by the second."""
    loop = fma_loop()
    print("| work | GFLOP/s | bare FMA loop | share |\n|---|---|---|---|")
    for name, *case in cases():
        ours, peak = np.max([(rate(*case), rate(*loop)) for _ in range(ROUNDS)], axis=0)
        print(f"| {name} | {ours:.0f} | {peak:.0f} | {ours / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
