"""How the variables and nodes of a file refer to each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from unfreeze.core import dtypes
from unfreeze.formats.importing.dataflow import FlowNode, Port, Role
from unfreeze.formats.importing.errors import require_support
from unfreeze.formats.samediff import calls, catalogue, records
from unfreeze.formats.samediff.records import FlatGraph, FlatNode, FlatVariable
from unfreeze.formats.samediff.table import dtype_of

LIST_WRITES = {"write_list": 2, "scatter_list": 2, "split_list": 1, "unstack_list": 1}
"""The ops that change a tensor array, and which of their inputs holds the new items."""
_ROLES: dict[str, Role] = {"Switch": "switch", "merge": "merge", "enter": "enter", "exit": "exit"}
_ROLES |= {"next_iteration": "next_iteration", "loop_cond": "loop_cond", "identity": "identity"}


class Links:
    """A node goes by the name of its first output, since only variables are sure to have names of their own."""

    def __init__(self, flat: FlatGraph) -> None:
        self.variables = {variable.name: variable for variable in flat.variables}
        self._by_id = {variable.id: variable for variable in flat.variables}
        if not flat.variables:
            raise ValueError("it holds no variables")
        if len(self.variables) != len(flat.variables) or len(self._by_id) != len(flat.variables):
            raise ValueError("expected each variable to have a name and an id of its own")
        self.nodes: dict[str, FlatNode] = {}
        self.outputs: dict[str, list[FlatVariable]] = {}
        self._ports: dict[str, Port] = {}
        for number, node in enumerate(flat.nodes):
            outputs = self._outputs_of(node)
            key = outputs[0].name if outputs else f"^{node.name}#{number}"
            self.nodes[key], self.outputs[key] = node, outputs
            for place, output in enumerate(outputs):
                if self._ports.setdefault(output.name, (key, place)) != (key, place):
                    raise ValueError(f"expected one node to compute {output.name!r}, got several")
        self.entries = _identify(self.nodes)
        self.sources = {
            name: variable
            for name, variable in self.variables.items()
            if name not in self._ports and variable.kind in (records.VARIABLE, records.CONSTANT, records.PLACEHOLDER)
        }
        self._ports |= {name: (name, 0) for name in self.sources}
        self._keys = {node.name: key for key, node in self.nodes.items()}
        self.inputs = {key: self._inputs_of(node) for key, node in self.nodes.items()}
        self._readers: defaultdict[str, list[str]] = defaultdict(list)
        for key, inputs in self.inputs.items():
            for variable in inputs:
                self._readers[variable.name].append(key)

    def _outputs_of(self, node: FlatNode) -> list[FlatVariable]:
        if missing := [name for name in node.output_names if name not in self.variables]:
            raise ValueError(f"the node {node.name!r} computes {missing[0]!r}, which is not among the variables")
        outputs = [self.variables[name] for name in node.output_names]
        while not node.output_names and (output := self._by_id.get(records.IntPair(node.id, len(outputs)))):
            outputs.append(output)
        return outputs

    def _inputs_of(self, node: FlatNode) -> list[FlatVariable]:
        for place, pair in enumerate(node.inputs):
            if pair not in self._by_id or self._by_id[pair].name not in self._ports:
                raise ValueError(f"nothing stores or computes input {place} of the node {node.name!r}")
        return [self._by_id[pair] for pair in node.inputs]

    def _controls(self, key: str, names: Iterable[str]) -> list[str]:
        """Files name variables and ops here. Importers leave the names of some nodes that they dropped."""
        keys = (self._ports[name][0] if name in self._ports else self._keys.get(name) for name in names)
        return [other for other in dict.fromkeys(keys) if other is not None and other != key]

    def flow_nodes(self) -> Iterator[FlowNode]:
        for name, variable in self.sources.items():
            yield FlowNode(name, "op", (), self._controls(name, variable.control_deps))
        for key, node in self.nodes.items():
            waits = [*node.control_deps, *node.variable_control_deps]
            waits += [name for output in self.outputs[key] for name in output.control_deps]
            role = _ROLES.get(self.entries[key].name, "op")
            frame = str(node.setting("frameName") or node.s_args or node.i_args) if role == "enter" else ""
            ports = [self._ports[variable.name] for variable in self.inputs[key]]
            yield FlowNode(key, role, ports, self._controls(key, waits), frame)

    def final_results(self) -> list[str]:
        """The results that no node reads."""
        return [
            output.name
            for key, outputs in self.outputs.items()
            if self.entries[key].name not in ("Assert", "noop")
            for output in outputs
            if not self._readers.get(output.name)
        ]

    def item_dtype(self, key: str) -> dtypes.DType:
        """Most files do not state the dtype of a tensor array, so it is taken from something that is written to it."""
        pending, seen = [key], {key}
        while pending:
            for reader in (other for output in self.outputs[pending.pop()] for other in self._readers[output.name]):
                name, inputs = self.entries[reader].name, self.inputs[reader]
                if name in LIST_WRITES:
                    return dtype_of(inputs[min(LIST_WRITES[name], len(inputs) - 1)].dtype)
                if name in _ROLES and reader not in seen:
                    seen.add(reader)
                    pending.append(reader)
        return dtype_of(self.nodes[key].d_args[0]) if self.nodes[key].d_args else dtypes.FLOAT32


def _identify(nodes: dict[str, FlatNode]) -> dict[str, catalogue.Entry]:
    entries = {key: entry for key, node in nodes.items() if (entry := calls.identify(node))}
    unknown = [node for key, node in nodes.items() if key not in entries]
    labels = [node.op_name or f"op {node.op_number} of type {node.op_type}" for node in unknown]
    require_support([(label, node.name) for label, node in zip(labels, unknown, strict=True)])
    return entries
