"""Tells a model's learned tensors from its other constants, and finds them by pattern."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes, mapped
from unfreeze.core.body import Body
from unfreeze.core.graph import GraphData
from unfreeze.core.schema import Role
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, is_stored, producer, stored_value
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.ops.quantized.quantization import dynamic_quantize, straight_through
from unfreeze.passes.matching import is_a, made_by

_PASSES_VALUES_ON = (Trait.ARRANGES | Trait.CONVERTS, low_rank_update)
_APPLIES_A_MASK = (ops.multiply, ops.where, ops.subtract)
_MASKED_OUT = -1e4
_LARGEST_EPSILON = 1e-3


class WeightFinder:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self._readers: defaultdict[Variable, list[tuple[Node, Role]]] = defaultdict(list)
        self._reads_data: set[Node] = set()
        """The nodes that depend on the values of the inputs, and not just on their shapes."""
        self._outer: dict[Variable, Variable] = {}
        self._index(graph.nodes)

    def _index(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            paired = [(role, self._outer.get(item, item)) for role, item in node.op.schema.paired(node.operands)]
            bodies = [item.program for item in node.attributes.values() if isinstance(item, Body)]
            if bodies and (captured := node.attributes.get("captured")):  # what a body does with them counts
                self._reads_data.add(node)
                for body in bodies:
                    for (_, outer), inner in zip(paired[-captured:], body.inputs[-captured:], strict=True):
                        self._outer[inner] = outer
                    self._index(body.nodes)
                paired = paired[:-captured]
            for role, operand in paired:
                if role.use == "data":
                    self._readers[operand].append((node, role))
                    if operand.kind == "placeholder" or producer(operand) in self._reads_data:
                        self._reads_data.add(node)

    def _passes_on(self, node: Node) -> bool:
        return is_a(node, _PASSES_VALUES_ON) or (node.op.has(Trait.JOINS) and node not in self._reads_data)

    def _only_configures(self, variable: Variable) -> bool:
        """Whether all that follows from `variable` ends as sizes, scales, angles or the like when it meets data."""
        pending, seen, configures = [variable], {variable}, False
        while pending:
            for node, role in self._readers[pending.pop()]:
                floats = {output for output in node.outputs if dtypes.carries_gradient(output.dtype)}
                if not floats or not _is_learned(node, role):
                    configures = True
                elif node in self._reads_data and not is_a(node, (_PASSES_VALUES_ON, Trait.LOOKS_UP | Trait.JOINS)):
                    return False
                else:
                    pending.extend(floats - seen)
                    seen |= floats
        return configures

    def uses(self, variable: Variable) -> Iterator[tuple[Node, Role]]:
        """The nodes that read `variable`, directly or through ops that only pass its values on."""
        pending, seen = [variable], set()
        while pending:
            for node, role in self._readers[pending.pop()]:
                yield node, role
                if self._passes_on(node) and node not in seen:
                    seen.add(node)
                    pending.extend(node.outputs)

    def is_weight(self, variable: Variable) -> bool:
        if variable.kind == "parameter":
            return True
        array = stored_value(variable)
        if (
            array is None
            or not dtypes.is_float(array.dtype)
            or variable in self._graph.literals
            or variable in self._graph.baked
        ):
            return False
        mapped.require_unchanged([array])
        uses = [
            (node, role)
            for node, role in self.uses(variable)
            if not self._passes_on(node) and not node.op.has(Trait.COMPARES)
        ]
        if array.ndim == 0 or array.size == 0 or not uses or not all(_is_learned(*use) for use in uses):
            return False
        if self._only_configures(variable):
            return False
        readers = [node for node, _ in uses]
        if any(node.op.has(Trait.HOLDS_WEIGHTS) for node in readers):
            return True
        if array.size == 1:
            later = [reader for node in readers for reader, _ in self.uses(node.outputs[0])]
            is_epsilon = 0 < array.flat[0] <= _LARGEST_EPSILON and any(
                node.op.has(Trait.SINGULAR_AT_ZERO) for node in later
            )
            # The bias of a single output is added; a lone factor is a scale.
            return not is_epsilon and all(node.op is ops.add for node in readers)
        is_switch = all(is_a(node, _APPLIES_A_MASK) for node in readers) and set(np.unique(array).tolist()) == {0, 1}
        return not is_switch and bool(array.min() > _MASKED_OUT)

    def paths(self, variable: Variable) -> set[str]:
        return {dotted(name) for name in (variable.name, *(node.name for node, _ in self.uses(variable))) if name}

    def matching(self, patterns: Sequence[str | Variable], candidates: Sequence[Variable], what: str) -> list[Variable]:
        """The `candidates` that any pattern matches. An exact name picks a variable even if it is not among them."""
        if not patterns and not candidates:
            raise GraphError(f"the graph has no {what}")
        paths = {variable: self.paths(variable) for variable in candidates}
        found = set() if patterns else set(candidates)
        for pattern in patterns:
            if not isinstance(pattern, str) or (
                self._graph.named(pattern) is not None and is_stored(self._graph.find(pattern))
            ):
                matched = [self._exact(self._graph.find(pattern))]
            else:
                matched = [
                    variable
                    for variable in candidates
                    if any(fnmatch.fnmatchcase(path, dotted(pattern)) for path in paths[variable])
                ]
            if not matched:
                examples = sorted({path for names in paths.values() for path in names})
                shown = ", ".join(map(repr, examples[:: max(1, len(examples) // 4)]))
                raise GraphError(
                    f"{pattern!r} matches none of the graph's {len(candidates)} {what}; their paths include {shown}"
                )
            found.update(matched)
        return [variable for variable in self._graph.variables.values() if variable in found]

    def _exact(self, variable: Variable) -> Variable:
        if not is_stored(variable) or not dtypes.is_float(variable.dtype):
            raise GraphError(f"expected a stored float tensor, got {variable!r}")
        self._graph.require_changeable(variable)
        return variable


def _is_learned(node: Node, role: Role) -> bool:
    if node.op.has(Trait.RECURRENT) and role.name in ("hidden", "cell"):
        return False
    if node.op.name == "multiply":  # what multiplies integer levels, or their scale, is a scale too
        return not any(made_by(item, (straight_through, dynamic_quantize), through=ops.cast) for item in node.inputs)
    return role.learned


def dotted(path: str) -> str:
    return path.replace("/", ".").lstrip(".")
