"""A table that names an op wrongly fails in silence: `ops.split` and `ops.einsum` make nodes of other names."""

import importlib

import pytest

from unfreeze.core.registry import OPS

MODULES = ["attribution.landmarks", "passes.weights", "autodiff.recompute", "ops.quantized.quantization"]


@pytest.mark.parametrize("name", MODULES)
def test_sets_of_op_names_hold_ops(name):
    importlib.import_module("unfreeze.ops.nn.tuning")
    importlib.import_module("unfreeze.ops.quantized.quantization")
    module = importlib.import_module(f"unfreeze.{name}")
    names = set().union(*(item for item in vars(module).values() if isinstance(item, set | frozenset)))
    assert names
    assert not names - OPS.keys()
