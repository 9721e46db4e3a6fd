"""Keras 2 files, written without Keras."""

import json

import h5py
import numpy as np


def write(path, *layers, weights=None, shape=(2,), version="2.2.4"):
    """A Sequential model on the input "x". A layer is its class and its config; `weights` has arrays by layer."""
    entry = ("InputLayer", {"name": "x", "batch_input_shape": [None, *shape], "dtype": "float32"})
    records = [{"class_name": kind, "config": config} for kind, config in (entry, *layers)]
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"], file.attrs["backend"] = version, "tensorflow"
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": {"layers": records}})
        groups = file.create_group("model_weights")
        groups.attrs["layer_names"] = list(weights or {})
        for layer, arrays in (weights or {}).items():
            groups.create_group(layer).attrs["weight_names"] = list(arrays)
            for name, array in arrays.items():
                groups[layer][name] = np.array(array, np.float32)
    return path


def custom(path):
    return write(path, ("Scale", {"name": "scale", "offset": 0.5}), weights={"scale": {"gain:0": [2, 3]}})
