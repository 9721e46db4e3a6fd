"""Rewrites `analysis/foreign_ops.tsv`: which of our ops each op of ONNX, TensorFlow and ND4J is read with.

It applies each import rule to stock inputs. For a rule that takes none of them, it lists the ops that its code names.
With --check, it changes nothing and fails if the table is out of date.
"""

import functools
import inspect
import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType, SimpleNamespace

import numpy as np

from unfreeze import ops
from unfreeze.analysis import catalogue
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, producer
from unfreeze.formats.onnx import import_rules
from unfreeze.formats.samediff import catalogue as nd4j
from unfreeze.formats.samediff import table
from unfreeze.formats.tensorflow import schemas, source

TABLE = Path(__file__).resolve().parent.parent / "src" / "unfreeze" / "analysis" / "foreign_ops.tsv"
FLOATS, INTEGERS, BOOLS = (TensorType(np.dtype(name), (3, 3)) for name in ("float32", "int32", "bool"))
AXIS, COUNT, ROWS = np.array(1, np.int32), np.array(3, np.int32), np.arange(3, dtype=np.int32)
STOCK_INPUTS = (
    *([type] * count for type in (FLOATS, INTEGERS, BOOLS) for count in (1, 2)),
    [FLOATS] * 3,
    [BOOLS, FLOATS, FLOATS],
    [FLOATS, AXIS],
    [FLOATS, ROWS],
    [FLOATS, ROWS, COUNT],
    [FLOATS, ROWS, FLOATS],
    [FLOATS, ROWS[:, None], FLOATS],
    [TensorType(np.dtype("float32"), (2, 3, 3, 3)), ROWS[1:]],
)
PLUMBING = {"identity", "cast", "reshape", "expand_dims", "squeeze", "broadcast_to"}
OPSET, HELPER_DEPTH = 21, 2


def apply_onnx(name, graph, inputs):
    scope = SimpleNamespace(trace=graph, opset=lambda domain: OPSET, seed=graph.random_seed)
    return import_rules.RULES["", name](import_rules.Source(scope, "", name, {}, ["output"]), *inputs)


def apply_tensorflow(name, graph, inputs):
    node = source.Source(schemas.Node(op=name), graph.literal, lambda: graph.random_seed(0))
    return source.RULES[name](node, *inputs)


def apply_nd4j(name, graph, inputs):
    return table.lookup(nd4j.find(name))(inputs, {})


def ops_behind(results):
    """Less those that only convert or rearrange."""
    found, seen = set(), set()
    pending = list(results) if isinstance(results, list | tuple) else [results]
    while pending:
        value = pending.pop()
        if isinstance(value, Variable) and (node := producer(value)) is not None and node not in seen:
            seen.add(node)
            found.add(node.op.name)
            pending += node.inputs[:1] if node.op.name in PLUMBING else node.inputs
    return found - PLUMBING


def built(apply, name):
    for stock in STOCK_INPUTS:
        graph = GraphData()
        inputs = [
            graph.literal(item) if isinstance(item, np.ndarray) else graph.add_placeholder(f"input_{place}", item)
            for place, item in enumerate(stock)
        ]
        with suppress(Exception):  # most inputs do not fit most ops, which say so in many ways
            if found := ops_behind(apply(name, graph, inputs)):
                return found
    return set()


def names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def mentioned(rule, depth=HELPER_DEPTH):
    if isinstance(rule, functools.partial):
        for part in (rule.func, *rule.args):
            yield from mentioned(part, depth)
    elif (name := getattr(rule, "__name__", "")) in ops.__all__ and getattr(ops, name) is rule:
        yield name
    elif inspect.isfunction(rule) and depth >= 0 and rule.__module__.startswith("unfreeze.formats"):
        names = set(names_in(rule.__code__))
        yield from names.intersection(ops.__all__) - {"shape", "size"} if "ops" in names else ()
        helpers = [rule.__globals__.get(name) for name in names]
        for helper in (*helpers, *(cell.cell_contents for cell in rule.__closure__ or ())):
            yield from mentioned(helper, depth - 1)


def named_by(rule, name):
    found = set(mentioned(rule))
    namesakes = {own for own in found if catalogue.spelling(own) == catalogue.spelling(name)}
    return namesakes or found - PLUMBING - {"shape", "size", "check"} or found


def rows():
    onnx_rules = {f"{domain}.{name}".lstrip("."): rule for (domain, name), rule in import_rules.RULES.items()}
    kernels = {entry.name: kernel.function for entry in nd4j.entries() if (kernel := table.lookup(entry))}
    yield "framework\tname\tread_with\n"
    for framework, rules, apply in [
        ("ONNX", onnx_rules, apply_onnx),
        ("TensorFlow", source.RULES, apply_tensorflow),
        ("ND4J", kernels, apply_nd4j),
    ]:
        for name in sorted(rules):
            if found := built(apply, name) or named_by(rules[name], name):
                yield f"{framework}\t{name}\t{','.join(sorted(found))}\n"


if __name__ == "__main__":
    text = "".join(rows())
    if "--check" not in sys.argv:
        TABLE.write_text(text)
    elif TABLE.read_text() != text:
        raise SystemExit(f"{TABLE.name} is out of date; run tools/foreign_ops.py")
