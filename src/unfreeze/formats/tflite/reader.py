"""Reads a `.tflite` file into a graph that keeps the names and dtypes of its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from unfreeze._util import limits
from unfreeze._util.errors import UnsupportedOpError
from unfreeze.core import editing
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.formats.cutting import Cut
from unfreeze.formats.files import read_bytes
from unfreeze.formats.importing.effects import Outcome, enforced
from unfreeze.formats.importing.errors import explaining, require_support
from unfreeze.formats.tflite import LiteOrigin, metadata, tensors
from unfreeze.formats.tflite.container import LiteFile, item_at
from unfreeze.formats.tflite.flat import Record
from unfreeze.formats.tflite.source import RULES
from unfreeze.formats.tflite.translation import Call, Reading, printable

_ACCELERATORS = {
    "edgetpu-custom-op": "the Edge TPU",
    "ethos-u": "an Ethos-U",
    "DISPATCH_OP": "an NPU",
    "NeutronGraph": "a Neutron NPU",
}


def read(path: Path, signature: str | None = None, cut: Cut | None = None) -> GraphData:
    with explaining(repr(str(path))):
        file = LiteFile(read_bytes(path))
        return translate(file, chosen_subgraph(file, signature), cut).graph


def chosen_subgraph(file: LiteFile, signature: str | None) -> int:
    """Without a signature the first, as in LiteRT."""
    known: dict[str, int] = {item.signature_key: item.subgraph_index for item in file.model.signature_defs}
    if signature is not None and signature not in known:
        raise ValueError(f"expected one of its signatures {list(known)}, got {signature!r}")
    return 0 if signature is None else known[signature]


def names_of(file: LiteFile, main: int) -> tuple[dict[int, str], dict[str, str]]:
    """A name of its own for each tensor, and the other names that lead to those. A signature's names come first."""
    subgraph, names, aliases = file.subgraph(main), dict[int, str](), dict[str, str]()
    signatures = [item for item in file.model.signature_defs if item.subgraph_index == main]
    claims = [(item.tensor_index, item.name) for found in signatures for item in (*found.inputs, *found.outputs)]
    ends = [*subgraph.inputs.tolist(), *subgraph.outputs.tolist(), *range(len(subgraph.tensors))]
    claims += [(index, item_at(subgraph.tensors, index, "tensors").name) for index in ends]
    for index, name in claims:
        if (name := printable(name)) and name not in aliases:
            aliases[name] = names.setdefault(index, name)
    for index, tensor in enumerate(subgraph.tensors):
        if index not in names:
            name = f"{printable(tensor.name) or 'tensor'}_{index}"
            while name in aliases:
                name += "_"
            names[index] = aliases[name] = name
    return names, {alias: name for alias, name in aliases.items() if alias != name}


def called_by(operator: Record) -> list[int]:
    """The subgraphs that it runs."""
    options = operator.builtin_options or operator.builtin_options2
    names = [name for name in options.layout.fields if "subgraph" in name] if options else []
    values = [getattr(options, name) for name in names]
    return [index for value in values for index in ([value] if isinstance(value, int) else value.tolist())]


def reachable(file: LiteFile, operators: Sequence[Record], main: int) -> Iterator[tuple[Any, Record]]:
    """`operators` and those that they run, each after its subgraph."""
    seen, pending = {main}, [(file.subgraph(main), operators)]
    while pending:
        subgraph, items = pending.pop()
        for operator in items:
            yield subgraph, operator
            for index in sorted(set(called_by(operator)) - seen):
                seen.add(index)
                pending.append((file.subgraph(index), file.subgraph(index).operators))


def _require_support(file: LiteFile, operators: Sequence[Record], main: int) -> None:
    missing = []
    for subgraph, operator in reachable(file, operators, main):
        op_type = file.op_name(operator)
        if op_type in _ACCELERATORS:
            raise UnsupportedOpError(
                f"it was compiled for {_ACCELERATORS[op_type]}, so its layers are machine code in the op {op_type}; "
                "load the .tflite file that was given to that compiler, and compile the result again",
                (op_type,),
            )
        if not (_has_tensorflow_rule(op_type[4:]) if op_type.startswith("Flex") else op_type in RULES):
            names = [item_at(subgraph.tensors, index, "tensors").name for index in operator.outputs[:1].tolist()]
            missing.append((printable(op_type), "".join(names)))
    require_support(missing)
    if unknown := sorted(name for name in file.unknown if name.endswith("Options")):
        raise NotImplementedError(f"its {unknown[0]} have fields of a newer schema than this release knows")

    def parts(index: int) -> tuple[int, list[int]]:
        items = operators if index == main else file.subgraph(index).operators
        return len(items), [called for item in items for called in called_by(item)]

    limits.require_expansion(main, parts)


def _has_tensorflow_rule(op_type: str) -> bool:
    from unfreeze.formats.tensorflow.reader import supported_ops

    return op_type in supported_ops()


def _needed(file: LiteFile, operators: Sequence[Record], outputs: Sequence[int], fed: set[int]) -> list[int]:
    """The places of the operators that `outputs` depend on, and of those that set the variables which these read."""
    wanted, chosen = set(outputs), set[int]()
    while True:
        count = len(chosen)
        for place, operator in reversed(list(enumerate(operators))):
            inputs, results = operator.inputs.tolist(), set(operator.outputs.tolist())
            is_effect = not results and (file.op_name(operator) == "CALL_ONCE" or not wanted.isdisjoint(inputs[:1]))
            if is_effect or (results - fed) & wanted:
                chosen.add(place)
                wanted.update(inputs)
        if len(chosen) == count:
            return sorted(chosen)


def translate(file: LiteFile, main: int, cut: Cut | None = None) -> Reading:
    subgraph, (names, aliases) = file.subgraph(main), names_of(file, main)
    reading = Reading(file, main, names, aliases=aliases)
    graph, call = reading.graph, Call(reading, main)
    graph.reserved_names, graph.relies_on_ranks = {*names.values(), *aliases}, True
    inputs, outputs = subgraph.inputs.tolist(), subgraph.outputs.tolist()
    chosen, given = list(range(len(subgraph.operators))), {}
    if cut is not None:
        indices = {name: index for index, name in names.items()}
        indices |= {alias: indices[name] for alias, name in aliases.items()}
        given = {indices[name]: type for name, type in cut.inputs.items() if name in indices}
        if cut.outputs and all(name in indices for name in cut.outputs):
            outputs = [indices[name] for name in cut.outputs]
        chosen = _needed(file, subgraph.operators, outputs, set(given))
    _require_support(file, [subgraph.operators[place] for place in chosen], main)

    marks_ranks = any(tensor.has_rank for tensor in subgraph.tensors)
    for index in dict.fromkeys([*inputs, *given]):
        type = given.get(index) or tensors.declared_type(call.tensor(index), marks_ranks)
        call.define(index, graph.add_placeholder(names[index], type))
    call.run(chosen)
    _finish(reading, call, outputs)
    graph.reserved_names = ()
    graph.metadata = metadata.entries(file)
    results = set(reading.results.values())
    inner = [item for item in graph.of_kind("result") if item not in results]
    graph.origin = LiteOrigin(file.content, main, aliases, inner)
    return reading


def _finish(reading: Reading, call: Call, outputs: Sequence[int]) -> None:
    graph, values = reading.graph, list(map(call.raw, outputs))
    if not all(isinstance(item, Variable) for item in values):
        raise NotImplementedError("only tensors are supported as outputs, not handles")
    graph.outputs = list(enforced(Outcome(values, call.effects), keep_constants=False).values)
    for place, (value, checked) in enumerate(zip(values, graph.outputs, strict=True)):
        if checked is not value and value.kind == "result":
            name = value.name
            value.rename(graph.fresh_name(f"{name}_unchecked"))
            checked.rename(name)
        elif checked is not value:
            graph.outputs[place] = value
    for cell, (_, value) in call.effects.writes.items():
        graph.states[cell.initial] = call.named(value, graph.fresh_name(f"{cell.initial.name}_next"))
    kept = {*graph.outputs, *graph.states}
    editing.remove(graph, [item for item in graph.unused(graph.of_kind("constant")) if item not in kept])
