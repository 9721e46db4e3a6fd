"""How much of the memory's bandwidth decoding one token uses, as it has to read every weight of its products once."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import inference
import models
import narrow_models
import numpy as np
import onnx

import unfreeze as uf
from unfreeze.engine.cpu.codegen import target
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, integer
from unfreeze.engine.cpu.runtime import jit

STREAMS, STREAM_BYTES, ROUNDS = 4, 2**26, 15
DECODERS = {
    "distilgpt2 in float32": (models.decoder_file, models.GPT2_CACHE),
    "SmolLM2-135M in 4 bits": (narrow_models.smollm_4_bits, narrow_models.SMOLLM_CACHE),
}


def reading_loop():
    """A function that does nothing but read far more than any cache holds, on every thread, and how many bytes."""
    code, lanes, threads = Builder(), target.host().lanes, uf.get_threads()
    memory, total = Register("ptr", 1, "%memory"), code.variable(constant("i32", 0, lanes))
    with code.loop(integer(0), integer(STREAM_BYTES), 4 * lanes) as position:
        for stream in range(STREAMS):
            address = code.address("i8", memory, code.binary("add", position, integer(stream * STREAM_BYTES)))
            code.store(code.binary("or", code.load("i32", lanes, total), code.load("i32", lanes, address)), total)
    code.store(code.load("i32", lanes, total), memory)
    header = 'define void @entry(ptr %memory) "min-legal-vector-width"="512" {'
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(jit.address_of("\n".join([header, code.text(), "ret void\n}"])))
    workers, arrays = ThreadPoolExecutor(threads), np.ones((threads, STREAMS * STREAM_BYTES), np.uint8)
    return lambda: list(workers.map(loop, [row.ctypes.data for row in arrays])), arrays.nbytes


def bytes_in_products(path):
    graph = onnx.load(path).graph
    read = {name for node in graph.node if node.op_type in ("MatMul", "Gemm", "MatMulNBits") for name in node.input}
    return sum(len(tensor.raw_data) for tensor in graph.initializer if tensor.name in read)


def rate(work, nbytes):
    clock = time.process_time if uf.get_threads() == 1 else time.perf_counter
    start = clock()
    work()
    return nbytes / (clock() - start) / 1e9


def main():
    loop = reading_loop()
    print("| one token of | MB read | GB/s | bare reading loop | share |\n|---|---|---|---|---|")
    for name, (file, cache) in DECODERS.items():
        run, feeds = inference.unfreeze(file(), uf.get_threads()), inference.next_token(cache)
        token = lambda run=run, feeds=feeds: run(feeds), bytes_in_products(file())
        ours, peak = np.max([(rate(*token), rate(*loop)) for _ in range(ROUNDS)], axis=0)
        print(f"| {name} | {token[1] / 1e6:.0f} | {ours:.1f} | {peak:.1f} | {ours / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
