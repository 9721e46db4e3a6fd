"""Writes a graph, or part of one, as a SameDiff `.fb` file."""

from __future__ import annotations

import itertools
import json
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError, OpError, UnsupportedOpError
from unfreeze.core.graph import GraphData
from unfreeze.core.sizes import symbol
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, stored_value, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.formats.samediff import SameDiffOrigin, arrays, records, training
from unfreeze.formats.samediff.export import (  # noqa: F401  # they add rules
    draws,
    flow,
    lists,
    mathematics,
    networks,
    shortfalls,
    sorting,
    structure,
)
from unfreeze.formats.samediff.export.target import Step, Target, Wire
from unfreeze.formats.samediff.records import FlatConfiguration, FlatGraph, FlatVariable, IntPair

_KINDS = {"parameter": records.VARIABLE, "constant": records.CONSTANT, "placeholder": records.PLACEHOLDER}
_LARGEST_FILE = 2**31 - 2**24


class _Translation:
    """The steps that compute some variables of a graph."""

    def __init__(self, graph: GraphData, roots: Sequence[Variable], opened: Collection[Variable] = ()) -> None:
        """Nothing is to rest on the declared sizes of the placeholders in `opened`."""
        self._opened = opened
        self.target, self.twins = Target(), dict[Variable, Variable]()
        self.unsupported: dict[str, Node | Variable] = {}
        nodes = nodes_between((), roots)
        needed = set(leaves(nodes, roots))
        for variable in graph.variables.values():
            if variable in needed:
                self._declare(
                    variable, is_literal=variable in graph.literals, counts_runs=variable is graph.run_counter
                )
        for node in nodes:
            self._write(node)
        for root in roots:
            if type_of(root).containers:
                self.unsupported.setdefault("a tensor list as an output", root)
        self.roots = {root: self._named(root) for root in roots if not self.unsupported}

    def _declare(self, variable: Variable, is_literal: bool, counts_runs: bool) -> None:
        if type_of(variable).containers:
            self.twins[variable] = self._list(variable)
        elif variable.kind == "placeholder" or not is_literal:
            wire = Wire(
                variable.dtype, _KINDS[variable.kind], variable.name, stored_value(variable), counts_runs=counts_runs
            )
            wire.trains = variable.kind == "parameter"
            type = type_of(variable)
            type = type.with_shape([symbol() for _ in type.shape]) if variable in self._opened else type
            self.twins[variable] = self.target.standing_for(wire, type)
        else:
            self.twins[variable] = self.target.literal(array_of(variable))
        if variable.dtype.name not in arrays.DTYPE_NUMBERS:
            self.unsupported.setdefault(variable.dtype.name, variable)

    def _list(self, variable: Variable) -> Variable:
        if is_stored(variable):
            return self.target.literal(array_of(variable))
        self.unsupported.setdefault("a tensor list as an input", variable)
        return self.target.blanks([type_of(variable)])[0]

    def _write(self, node: Node) -> None:
        target = self.target
        target.node_name, target.unsupported = node.name or node.outputs[0].name, []
        with node.op.explaining_errors(node.operands, node):
            results = target.apply(node.op, map_operands(self.twins.__getitem__, node.operands), node.attributes)
        for variable, result in zip(node.outputs, results, strict=True):
            self.twins[variable] = result
            if not (is_stored(result) or target.unsupported or type_of(result).containers):
                self._named(variable)
        self.unsupported = dict.fromkeys(target.unsupported, node) | self.unsupported
        is_draw = node.op.name.startswith("random_") or node.op.name.endswith("dropout")
        if is_draw and any(target.wire(result).counts_runs for result in results):
            self.unsupported.setdefault(f"{node.op.name} (with a new seed for each run)", node)

    def _named(self, variable: Variable) -> Wire:
        wire = self.target.wire(self.twins[variable])
        if wire.name != variable.name and (wire.name or wire.step is None):
            self.twins[variable] = self.target.emit("identity", self.twins[variable], giving=type_of(variable))
            wire = self.target.wire(self.twins[variable])
        wire.name = variable.name
        return wire

    def _store_signed(self, wire: Wire) -> None:
        """ND4J cannot read arrays of uint32 or uint64, so the wire becomes a cast of a signed array."""
        assert wire.array is not None
        signed = self.target.wire(wire.array.view(f"i{wire.dtype.itemsize}"))
        self.target.node_name = wire.name or "unsigned"
        wire.step = self.target.add("cast", [signed], [], i_args=[arrays.DTYPE_NUMBERS[wire.dtype.name]])
        wire.step.outputs, wire.kind, wire.array = [wire], records.ARRAY, None

    def needed(self) -> tuple[list[Wire], list[Step]]:
        """The wires that no step computes, and the steps."""
        seen, pending = dict[Wire, None](), list(self.roots.values())[::-1]
        while pending:
            if (wire := pending.pop()) not in seen:
                seen[wire] = None
                if wire.array is not None and wire.dtype.name in ("uint32", "uint64"):
                    self._store_signed(wire)
                pending += [*wire.step.inputs, *wire.step.waits_for][::-1] if wire.step else ()
        given = [twin for variable, twin in self.twins.items() if variable.kind != "result"]
        declared = list(map(self.target.wire, self.target.parts(*given)))
        steps = {wire.step for wire in seen}
        sources = [wire for wire in dict.fromkeys([*declared, *seen]) if wire in seen and wire.step is None]
        return sources, [step for step in self.target.steps if step in steps]


class _Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._numbers = set(taken), itertools.count(1)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name


def _tables(graph: GraphData, sources: Sequence[Wire], steps: Sequence[Step]) -> FlatGraph:
    names, variables = _Names(graph.variables), dict[Wire, FlatVariable]()

    def add(wire: Wire, id: IntPair, stem: str) -> None:
        dtype, array = arrays.DTYPE_NUMBERS[wire.dtype.name], None if wire.array is None else arrays.to_flat(wire.array)
        shape = graph.variables[wire.name].shape if wire.kind == records.PLACEHOLDER else None
        sizes = None if shape is None else [size if isinstance(size, int) else -1 for size in shape]
        variables[wire] = FlatVariable(id, wire.name or names.fresh(stem), dtype, sizes, array, -1, wire.kind)

    for number, wire in enumerate(sources, 1):
        add(wire, IntPair(number, 0), "constant")
    for number, step in enumerate(steps, len(sources) + 1):
        step.node.id, step.node.output_positions = number, range(len(variables), len(variables) + len(step.outputs))
        for place, wire in enumerate(step.outputs):
            add(wire, IntPair(number, place), f"{step.node.name}/{step.node.op_name}")
    for step in steps:
        node, outputs = step.node, [variables[wire] for wire in step.outputs]
        node.name = outputs[0].name  # SameDiff takes a variable that has a node's name for that node's output
        node.inputs = [id for wire in step.inputs if (id := variables[wire].id)]
        node.output_names, node.output_types = [item.name for item in outputs], [item.dtype for item in outputs]
        node.control_deps = [variables[wire].name for wire in step.waits_for]
        for wire in step.waits_for:
            variables[wire].control_dep_for_ops = [*variables[wire].control_dep_for_ops, node.name]
    return FlatGraph(
        variables=list(variables.values()),
        nodes=[step.node for step in steps],
        configuration=FlatConfiguration(-1, output_mode=3, time_statistics=True),
        placeholders=[wire.name for wire in sources if wire.kind == records.PLACEHOLDER],
    )


def _add_training(flat: FlatGraph, graph: GraphData, written: Collection[Variable], path: Path) -> None:
    names = {variable.name for variable in written}
    if isinstance(graph.origin, SameDiffOrigin):
        flat.losses = [name for name in graph.origin.losses if name in names]
    if graph.training and (config := graph.training.within(written)):
        flat.losses = [loss.name for loss in config.losses]
        try:
            flat.training_config, flat.updater_state = training.write(config, flat.placeholders)
        except training.NoEquivalentError as error:
            warnings.warn(
                f"{str(path)!r} is saved without a training config: SameDiff cannot express {error}", stacklevel=5
            )


def _whole(graph: GraphData) -> list[Variable]:
    """The variables that everything else leads to."""
    ends = [item for item in graph.unused(graph.of_kind("result")) if item not in graph.cut_loose]
    stored = [item for item in graph.variables.values() if item.kind != "result" and item is not graph.run_counter]
    return [*ends, *(item for item in stored if item not in graph.literals)]


def _unchecked(graph: GraphData) -> set[Variable]:
    declared = graph.origin.unchecked if isinstance(graph.origin, SameDiffOrigin) else {}
    return {item for item in graph.of_kind("placeholder") if item.shape and item.shape == declared.get(item.name)}


def _translated(graph: GraphData, roots: Sequence[Variable], unchecked: set[Variable]) -> _Translation:
    """A file of ND4J's should still take the sizes that it took before, unless some op needs to know them."""
    with suppress(OpError):
        if unchecked and not (translation := _Translation(graph, roots, unchecked)).unsupported:
            return translation
    return _Translation(graph, roots)


def write(graph: GraphData, outputs: Sequence[Variable] | None, path: Path) -> None:
    refusal, others = f"cannot save {str(path)!r}", _whole(graph) if outputs is None else []
    outputs = graph.default_outputs() if outputs is None else outputs
    if not (outputs or others):
        raise ModelFileError(f"{refusal}: the graph is empty")
    unchecked = _unchecked(graph)
    try:
        translation = _translated(graph, [*outputs, *others], unchecked)
    except OpError as error:
        raise ModelFileError(f"{refusal}: {error}") from None
    if unsupported := translation.unsupported:
        listed = "".join(f"\n  {name} in {where!r}" for name, where in sorted(unsupported.items()))
        raise UnsupportedOpError(
            f"{refusal}: expected ops that ND4J can express, but these are not:{listed}",
            tuple(sorted({name.partition(" (")[0] for name in unsupported})),
        )
    sources, steps = translation.needed()
    if (size := sum(wire.array.nbytes for wire in sources if wire.array is not None)) > _LARGEST_FILE:
        raise ModelFileError(f"{refusal}: expected less than 2 GB of weights, which is all that a .fb file holds")
    flat = _tables(graph, sources, steps)
    written = {graph.variables[item.name] for item in flat.variables if item.name in graph.variables}
    _add_training(flat, graph, written, path)
    if (
        size := size + sum(len(array.buffer) for state in flat.updater_state for array in state.values)
    ) > _LARGEST_FILE:
        raise ModelFileError(f"{refusal}: expected less than 2 GB of weights and optimiser state together")
    checked = [item for name in flat.placeholders if (item := graph.variables[name]) not in unchecked]
    own: dict[str, object] = {
        "outputs": [output.name for output in outputs],
        "shapes": {item.name: item.shape for item in checked if item.shape is not None},
        "literals": [
            item.name for item in flat.variables if item.kind == records.CONSTANT and item.name not in graph.variables
        ],
    }
    if graph.metadata:
        own["metadata"] = graph.metadata
    flat.metadata_keys, flat.metadata_values = [records.OWN_KEY], [json.dumps(own)]
    trained = [graph.variables[name] for name in flat.losses] or outputs
    if warning := shortfalls.warning(path, steps, [translation.target.wire(translation.twins[x]) for x in trained]):
        warnings.warn(warning, stacklevel=4)
    with replacing(path) as file:
        file.write(records.encode(flat, size + 512 * len(flat.variables)))
