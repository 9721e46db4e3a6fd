"""Quantising and audio ops. Each line of `recorded_ops.jsonl` is a call of `tf.raw_ops`, and what TensorFlow gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.formats.tensorflow import tensorflow_text as text

ROWS = [json.loads(line) for line in Path(__file__).with_name("recorded_ops.jsonl").read_text().splitlines()]
# TensorFlow rescales in fixed point, or rounds each term apart in float32.
LEVELS_OFF = {"Requantize": 1, "QuantizeDownAndShrinkRange": 1, "QuantizedAdd": 256, "QuantizedBiasAdd": 256}


def type_name(dtype):
    return "DT_" + dtype.replace("float32", "float").upper()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["op"])
def test_op_gives_what_tensorflow_gave(row, tmp_path):
    nodes = []
    for place, (dtype, values) in enumerate(row["inputs"]):
        content = f"{'float' if dtype == 'float32' else 'int'}_val: {np.ravel(values).tolist()}"
        nodes.append(text.stored(f"in{place}", type_name(dtype), np.shape(values), content))
    attributes = {
        name: text.Raw(f"type: {type_name(value['type'])}") if isinstance(value, dict) else value
        for name, value in row["attributes"].items()
    }
    nodes.append(text.node("out", row["op"], *(f"in{place}" for place in range(len(nodes))), **attributes))
    graph = text.load(tmp_path, *nodes)
    for place, (dtype, values) in enumerate(row["outputs"]):
        (got,) = graph.run({}, f"out:{place}").values()
        assert (got.dtype, got.shape) == (dtype.removeprefix("q"), np.shape(values))
        if dtype == "float32":
            np.testing.assert_allclose(got, values, rtol=1e-5, atol=2e-5)
        else:
            np.testing.assert_allclose(np.int64(got), values, rtol=0, atol=LEVELS_OFF.get(row["op"], 0))
