"""Rewrites `tests/data/tflite_results.npz` with what LiteRT gives for the tests' files. It needs `ai-edge-litert`."""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.formats.tflite import cases

REFERENCE, USUAL = OpResolverType.BUILTIN_REF, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
"""The reference kernels lack some ops, and their local response norm leaves out the last channel of its window."""


def results(model, kernels):
    machine = Interpreter(model_content=model.content(), experimental_op_resolver_type=kernels)
    machine.allocate_tensors()
    for _ in range(cases.CALLS):
        for tensor, array in zip(machine.get_input_details(), model.feeds, strict=True):
            machine.set_tensor(tensor["index"], array)
        machine.invoke()
    return [machine.get_tensor(tensor["index"]) for tensor in machine.get_output_details()]


if __name__ == "__main__":
    recorded = {}
    for name in cases.CASES:
        try:
            arrays = results(cases.build(name), USUAL if name.startswith("LOCAL_RESPONSE") else REFERENCE)
        except (RuntimeError, ValueError):
            arrays = results(cases.build(name), USUAL)
        recorded |= {f"{name}/{place}": array for place, array in enumerate(arrays)}
    np.savez_compressed(cases.RECORDED, **recorded)
