"""Writes GraphDefs in TensorFlow's text format."""

import json

import numpy as np

import unfreeze as uf

TYPES = {"float32": "DT_FLOAT", "float64": "DT_DOUBLE", "int32": "DT_INT32", "int64": "DT_INT64", "bool": "DT_BOOL"}
FIELDS = {"float32": "float_val", "float64": "double_val", "int32": "int_val", "int64": "int64_val", "bool": "bool_val"}


class Raw(str):
    """An attribute's value, already as text."""


FLOAT, INT, BOOL, STRING = (Raw(f"type: DT_{name}") for name in ("FLOAT", "INT32", "BOOL", "STRING"))


def dims(sizes):
    return " ".join(f"dim {{ size: {-1 if size is None else size} }}" for size in sizes)


def shape(*sizes):
    return Raw(f"shape {{ {dims(sizes)} }}")


def func(name):
    return Raw(f'func {{ name: "{name}" }}')


def attribute(value):
    if isinstance(value, Raw):
        return value
    if isinstance(value, list):
        return f"list {{ {' '.join(map(attribute, value))} }}"
    return f"{ {bool: 'b', int: 'i', float: 'f', str: 's'}[type(value)] }: {json.dumps(value)}"


def node(name, op, *inputs, **attributes):
    listed = " ".join(f'input: "{item}"' for item in inputs)
    pairs = " ".join(f'attr {{ key: "{key}" value {{ {attribute(value)} }} }}' for key, value in attributes.items())
    return f'node {{ name: "{name}" op: "{op}" {listed} {pairs} }}\n'


def stored(name, type, sizes, content, *controls):
    value = Raw(f"tensor {{ dtype: {type} tensor_shape {{ {dims(sizes)} }} {content} }}")
    return node(name, "Const", *controls, value=value)


def const(name, value, *controls):
    """Python's floats and ints become float32 and int32."""
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return stored(name, "DT_STRING", array.shape, f"string_val: {json.dumps(array.ravel().tolist())}", *controls)
    if not isinstance(value, np.ndarray) and array.dtype != bool:
        array = array.astype(f"{array.dtype.kind}4")
    content = f"{FIELDS[array.dtype.name]}: {json.dumps(array.ravel().tolist())}"
    return stored(name, TYPES[array.dtype.name], array.shape, content, *controls)


def placeholder(name, dtype, *sizes):
    return node(name, "Placeholder", dtype=dtype, shape=shape(*sizes))


def function(name, arguments, results, *nodes, controls=()):
    inputs = " ".join(f'input_arg {{ name: "{item}" }}' for item in arguments)
    outputs = " ".join(f'output_arg {{ name: "out{place}" }}' for place in range(len(results)))
    returns = " ".join(f'ret {{ key: "out{place}" value: "{item}" }}' for place, item in enumerate(results))
    waits = " ".join(f'control_ret {{ key: "{item}" value: "{item}" }}' for item in controls)
    body = "".join(nodes).replace("node {", "node_def {")
    return f'function {{ signature {{ name: "{name}" {inputs} {outputs} }} {body} {returns} {waits} }}\n'


def graph_text(*parts):
    functions = "".join(part for part in parts if part.startswith("function"))
    nodes = "".join(part for part in parts if not part.startswith("function"))
    return f"{nodes} library {{ {functions} }} versions {{ producer: 1000 }}"


def load(folder, *parts):
    (folder / "graph.pbtxt").write_text(graph_text(*parts))
    return uf.load(folder / "graph.pbtxt")


def frame(name, variables, condition, invariants=()):
    """A TensorFlow 1 loop. `variables` maps each to its first and its next value.

    The condition reads `{name}/{variable}`, the body `{name}/{variable}/now`, the rest `{name}/{variable}/last`.
    """
    parts = [node(f"{name}/cond", "LoopCond", condition)]
    parts += [node(f"{name}/{item}", "Enter", source, frame_name=name, is_constant=True) for item, source in invariants]
    for variable, (first, following) in variables.items():
        stem = f"{name}/{variable}"
        parts += [
            node(f"{stem}/enter", "Enter", first, frame_name=name),
            node(stem, "Merge", f"{stem}/enter", f"{stem}/next"),
            node(f"{stem}/switch", "Switch", stem, f"{name}/cond"),
            node(f"{stem}/now", "Identity", f"{stem}/switch:1"),
            node(f"{stem}/next", "NextIteration", following),
            node(f"{stem}/last", "Exit", f"{stem}/switch"),
        ]
    return "".join(parts)
