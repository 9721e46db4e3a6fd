"""Writes a graph, or a part of one, as a .ufz file."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError
from unfreeze.core import pickling
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.editing import with_states
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Op
from unfreeze.core.registry import OPS
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.formats.native import archive, tensors
from unfreeze.formats.native.origins import encode_origin
from unfreeze.formats.native.values import Encoder, dtype_name, unique


def write(graph: GraphData, outputs: Sequence[Variable] | None, path: Path) -> None:
    writer = _Writer()
    try:
        document = json.dumps(writer.document(graph, outputs), separators=(",", ":"), allow_nan=False)
    except ModelFileError as error:
        raise ModelFileError(f"cannot save {str(path)!r}: {error}") from None
    members: dict[str, Iterable[bytes | memoryview]] = {
        archive.GRAPH: [document.encode()],
        archive.WEIGHTS: tensors.chunks(writer.encoder.tensors),
    }
    if writer.slots:
        members[archive.OPTIMIZER] = tensors.chunks(writer.slots)
    with replacing(path) as file:
        archive.write_archive(file, members)


class _Writer:
    def __init__(self) -> None:
        self.encoder = Encoder(self._body)
        self.slots: dict[str, Array] = {}
        self._user_ops: dict[str, Op] = {}

    def document(self, graph: GraphData, outputs: Sequence[Variable] | None) -> dict[str, Any]:
        nodes, names = graph.nodes, {variable: name for name, variable in graph.variables.items()}
        if outputs is not None:
            nodes = nodes_between((), roots := with_states(graph, outputs))
            needed = {item for node in nodes for item in (*node.inputs, *node.outputs)}.union(roots)
            names = {variable: name for variable, name in names.items() if variable in needed}
        places = {node: place for place, node in enumerate(nodes)}

        def named(variables: Iterable[Variable]) -> list[str]:
            return sorted(names[variable] for variable in variables if variable in names)

        def placed(some: Iterable[Node]) -> list[int]:
            return sorted(places[node] for node in some if node in places)

        declared = graph.outputs if outputs is None else outputs
        training = graph.training and graph.training.within(names)
        examples = None if graph.eager is None else graph.eager.examples
        return {
            **self._computation(names, nodes, {item for item in names if item.kind == "placeholder"}),
            "outputs": None if declared is None else [names[variable] for variable in declared],
            "literals": named(graph.literals),
            "baked": named(graph.baked),
            "cut_loose": named(graph.cut_loose),
            "states": {names[old]: names[new] for old, new in graph.states.items() if old in names and new in names},
            "relies_on_ranks": graph.relies_on_ranks,
            "derivations": [
                {"nodes": placed(item.nodes), "sources": placed(item.sources), "wrt": named(item.wrt)}
                for item in graph.derivations
                if placed(item.nodes)
            ],
            "random": {
                "counter": None if graph.run_counter is None else names.get(graph.run_counter),
                "runs": pickling.position(graph.runs),
                "next_stream": pickling.position(graph.unseeded),
            },
            "examples": examples
            and self.encoder.encode_each({names[item]: array for item, array in examples.items() if item in names}),
            "origin": encode_origin(graph, self.encoder, names, places),
            "metadata": graph.metadata,
            "training": training and self._training(training),
            "bodies": self.encoder.bodies,
            "arrays": self.encoder.arrays,
        }

    def _computation(self, names: Mapping[Variable, str], nodes: Sequence[Node], inputs: set[Variable]) -> Any:
        variables = []
        for variable, name in names.items():
            entry: dict[str, Any] = {"name": name, "kind": "placeholder" if variable in inputs else variable.kind}
            if variable in inputs:
                entry["type"] = self.encoder.encode(type_of(variable))
            elif is_stored(variable):
                entry["value"] = self.encoder.encode(array_of(variable), name)
            variables.append(entry)
        return {"variables": variables, "nodes": [self._node(node, names) for node in nodes]}

    def _node(self, node: Node, names: Mapping[Variable, str]) -> dict[str, Any]:
        op = node.op
        entry = {
            "op": op.name,
            "name": node.name,
            "operands": map_operands(names.__getitem__, node.operands),
            "attributes": self.encoder.encode_each(node.attributes),
            "outputs": [names[output] for output in node.outputs],
        }
        if OPS.get(op.name) is not op:
            if self._user_ops.setdefault(op.name, op) is not op:
                raise ModelFileError(
                    f"it has two different ops named {op.name!r}, and a file stores only names; give each its own"
                )
            entry["user_dtypes"] = [dtype_name(output.dtype) for output in node.outputs]
        return entry

    def _body(self, body: Body) -> dict[str, Any]:
        program, named = body.program, dict[str, Variable]()
        results = (output for node in program.nodes for output in node.outputs)
        for variable in dict.fromkeys([*program.inputs, *program.stored, *results]):
            named[unique(variable.name or "literal", named)] = variable
        names = {variable: name for name, variable in named.items()}
        return {
            "inputs": [names[variable] for variable in program.inputs],
            "outputs": [names[variable] for variable in program.outputs],
            **self._computation(names, program.nodes, set(program.inputs)),
        }

    def _training(self, config: TrainingConfig) -> dict[str, Any]:
        state: dict[str, dict[str, str]] = {}
        for parameter, slots in config.state.items():
            keys = state[parameter.name] = {}
            for slot, array in slots.items():
                keys[slot] = unique(f"{parameter.name}/{slot}", self.slots)
                self.slots[keys[slot]] = array.astype(slots.get(MASTER, parameter).dtype, copy=False)
        return vars(config) | {
            "losses": [loss.name for loss in config.losses],
            "groups": [[[item.name for item in members], settings] for members, settings in config.groups],
            "state": state,
        }
