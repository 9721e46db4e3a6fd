"""Tells a model's learned tensors from its other constants, and finds them by pattern."""

from __future__ import annotations

import enum
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes, mapped
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.schema import Role
from unfreeze.core.traits import Trait
from unfreeze.core.variable import (
    Node,
    Variable,
    array_of,
    graph_of,
    is_stored,
    is_unnamed,
    producer,
    stored_value,
    type_of,
)
from unfreeze.core.walk import nodes_between
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.ops.quantized.quantization import dynamic_quantize, straight_through
from unfreeze.passes.formulas import formula_of, has_round_values
from unfreeze.passes.matching import is_a, made_by

_PASSES_VALUES_ON = (Trait.ARRANGES | Trait.CONVERTS, low_rank_update)
_APPLIES_A_MASK = (ops.multiply, ops.where, ops.subtract)
_MASKED_OUT = -1e4
_LARGEST_EPSILON = 1e-3
_MOST_COLOURS = 4
_KEEPS_FEATURES = Trait.KEEPS_VALUES | Trait.RESHAPES | Trait.PERMUTES
_NORMS = (ops.group_norm, ops.layer_norm, ops.rms_norm, ops.batch_norm)
_STATED = {
    "trained": "the file says that it is trained",
    "frozen": "a weight that the file freezes",
    "fixed": "the file says that it is not trained",
    **dict.fromkeys(("biased", "unbiased"), "a running statistic"),
}
_EXPORTERS_NAME = re.compile(
    r"\d+|(val|_v|_val|ones|zeros|full)_?\d*|onnx::.*|.*(Constant|const_fold|/ones|/zeros|/Const).*"
)
"""Such as an exporter gives to a tensor that was no parameter of the model."""


class Verdict(NamedTuple):
    is_weight: bool
    reason: str


class _Place(enum.Flag):
    """What lies between the inputs and a node."""

    LAYER = enum.auto()
    STATISTICS = enum.auto()
    """A reduction, as in a norm that is spelled out."""
    DECODING = enum.auto()
    """A slice, sigmoid or exponential since the last layer or reduction."""


class WeightFinder:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self._readers: defaultdict[Variable, list[tuple[Node, Role]]] = defaultdict(list)
        self._reads_data: set[Node] = set()
        """The nodes that depend on the values of the inputs, and not just on their shapes."""
        self._outer: dict[Variable, Variable] = {}
        self._places: dict[Node, _Place] = {}
        self._index(graph.nodes)
        layers = [node for node in self._places if self._is_layer(node)]
        self._before_layers = set(nodes_between((), [item for node in layers for item in node.inputs]))
        self._has_layers = bool(layers)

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
                    if (
                        operand.kind == "placeholder"
                        or operand in self._graph.states
                        or producer(operand) in self._reads_data
                    ):
                        self._reads_data.add(node)
            self._places[node] = self._place_after(
                node, [producer(item) for role, item in paired if role.use == "data"]
            )

    def _is_layer(self, node: Node) -> bool:
        if any(isinstance(item, Body) for item in node.attributes.values()):
            return any(
                self._is_layer(inner)
                for body in node.attributes.values()
                if isinstance(body, Body)
                for inner in body.program.nodes
            )
        is_table = node.op.has(Trait.LOOKS_UP) and is_stored(node.inputs[0]) and dtypes.is_float(node.inputs[0].dtype)
        return is_table or node.op.has(Trait.HOLDS_WEIGHTS)

    def _place_after(self, node: Node, sources: Sequence[Node | None]) -> _Place:
        place = _Place(0)
        for source in sources:
            if source in self._reads_data:
                place |= self._places.get(source, _Place.LAYER)
        if self._is_layer(node):
            return _Place.LAYER
        if node.op.has(Trait.REDUCES) or is_a(node, _NORMS):
            return place & ~_Place.DECODING | _Place.STATISTICS
        return place | _Place.DECODING if is_a(node, (Trait.SLICES, ops.sigmoid, ops.exp)) else place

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
        return self.verdict(variable).is_weight

    def verdict(self, variable: Variable) -> Verdict:
        """By what reads the tensor, and then by its values."""
        if variable.kind == "parameter":
            return Verdict(True, "trainable already")
        if is_stored(variable) and (standing := self._graph.origin.standing(variable.name)):
            return Verdict(standing in ("trained", "frozen") and dtypes.is_float(variable.dtype), _STATED[standing])
        array = stored_value(variable)
        if not isinstance(array, np.ndarray) or not dtypes.is_float(array.dtype) or array.size == 0:
            return Verdict(False, "no stored floats")
        mapped.require_unchanged([array])
        uses = [use for use in self.uses(variable) if not self._passes_on(use[0]) and not use[0].op.has(Trait.COMPARES)]
        readers = [node for node, _ in uses]
        if variable in self._graph.states or (uses and not array.any() and any(map(self._starts_a_state, uses))):
            return Verdict(False, "the initial value of a state")
        if any(role.name in ("master", "stretch") for _, role in uses):
            return Verdict(True, "stands in for quantised weights")
        if variable in self._graph.baked or not uses:
            return Verdict(False, "a setting, or unused")
        if unlearned := [(node, role) for node, role in uses if not _is_learned(node, role)]:
            return Verdict(False, "the {1.name} of {0.op.name}".format(*unlearned[0]))
        if self._only_configures(variable):
            return Verdict(False, "only gives sizes, scales or angles")
        is_bias = all(self._adds_a_bias(node, array.size) for node in readers)
        # A lone number that a file spells as a tensor of the layer's rank is a bias, even in the place of a literal.
        if variable in self._graph.literals and not (
            is_bias and array.size == 1 and array.ndim and not is_unnamed(variable)
        ):
            return Verdict(False, "written into the computation")
        if is_bias:
            return Verdict(True, "the bias of a layer")
        if array.ndim == 0:
            return Verdict(False, "a single number")
        if cause := self._computed(variable, uses):
            return Verdict(False, cause)
        for node, role in uses:
            if node.op.has(Trait.HOLDS_WEIGHTS):
                return Verdict(
                    True, f"an operand of {node.op.name}" if role.name in "xy" else f"the {role.name} of {node.op.name}"
                )
        cause = self._lone_constant(array, readers) if array.size == 1 else self._fixed_table(array, readers)
        return Verdict(not cause, cause or f"a table that {readers[0].op.name} applies to the data")

    def _starts_a_state(self, use: tuple[Node, Role]) -> bool:
        """For a tensor of zeros: whether it is carried by a loop, multiplied by stored weights, or gated."""
        node, role = use
        if any(isinstance(item, Body) for item in node.attributes.values()):
            return True
        if node.op.has(Trait.CONTRACTS):
            return role.name == "x" and node not in self._reads_data
        return node.op is ops.multiply and any(made_by(x, (ops.sigmoid, ops.hard_sigmoid)) for x in node.inputs)

    def _adds_a_bias(self, node: Node, count: int) -> bool:
        """Whether the node adds `count` numbers to as many features, straight from a layer that has no bias."""
        for item in node.inputs if node.op is ops.add else ():
            layer = made_by(item, Trait.CONTRACTS | Trait.CONVOLVES, _KEEPS_FEATURES)
            if (
                layer is not None
                and len(layer.inputs) == 2
                and not all(x.kind != "constant" and producer(x) in self._reads_data for x in layer.inputs)
            ):
                shape = layer.outputs[0].shape or type_of(layer.inputs[1]).static_shape or ()
                features = (
                    shape[1:2]
                    if layer.op.has(Trait.CONVOLVES)
                    else shape[-1:]
                    if len(layer.inputs[1].shape or "..") > 1
                    else (1,)
                )
                return features == (count,)
        return False

    def _computed(self, variable: Variable, uses: Sequence[tuple[Node, Role]]) -> str | None:
        """Why the values look computed and not learned, if they do."""
        array = array_of(variable)
        is_kernel = any(node.op.has(Trait.CONVOLVES) and node.inputs[1] is variable for node, _ in uses)
        if formula := formula_of(array, is_kernel):
            return formula
        if not is_uniform(array) or array.flat[0] not in (0, 1):
            return None
        if all(is_a(node, _NORMS) for node, _ in uses) and _EXPORTERS_NAME.fullmatch(variable.name):
            return "the ones or zeros of a norm that has no weights"
        kernels = [node.inputs[1] for node, role in uses if node.op.has(Trait.CONVOLVES) and role.name == "bias"]
        if len(kernels) == len(uses) and all(is_stored(x) and formula_of(array_of(x), True) for x in kernels):
            return "the zero bias of fixed filters"
        return None

    def _lone_constant(self, array: Array, readers: Sequence[Node]) -> str | None:
        later = [reader for node in readers for reader, _ in self.uses(node.outputs[0])]
        if 0 < array.flat[0] <= _LARGEST_EPSILON and any(node.op.has(Trait.SINGULAR_AT_ZERO) for node in later):
            return "an epsilon"
        if not all(node.op is ops.add for node in readers):
            return "a single factor"
        return "a round number in a formula" if self._has_layers and array.any() and array.flat[0] % 0.5 == 0 else None

    def _fixed_table(self, array: Array, readers: Sequence[Node]) -> str | None:
        """Why a tensor that no layer reads is no weight either, if there is a cause."""
        if array.min() <= _MASKED_OUT:
            return "a mask"
        if all(is_a(node, _APPLIES_A_MASK) for node in readers) and set(np.unique(array).tolist()) == {0, 1}:
            return "a mask"
        if not self._has_layers or not all(node.op.has(Trait.ELEMENTWISE) for node in readers):
            return None
        places = [self._places[node] for node in readers]
        is_last = self._before_layers.isdisjoint(readers) and all(_Place.LAYER in place for place in places)
        if not any(place & (_Place.LAYER | _Place.STATISTICS) for place in places):
            is_per_colour = array.size <= _MOST_COLOURS and all(
                len(node.outputs[0].shape or "...") > 2 for node in readers
            )
            if is_per_colour or all(is_a(node, (ops.subtract, ops.divide)) for node in readers):
                return "normalises the input"
        if is_last and all(_Place.DECODING in place for place in places):
            return "decodes the outputs, as anchors and strides do"
        if is_uniform(array) and array.flat[0] in (0, 1):  # how a scale or an offset starts out
            is_in_gelu = any(
                made_by(x, (ops.erf, ops.tanh)) for node in readers if node.op is ops.add for x in node.inputs
            )
            return "a round number in a formula" if is_in_gelu and array.flat[0] == 1 else None
        if has_round_values(array) and (is_last or (array.size >= 16 and not is_uniform(array))):
            return "round numbers, as in a grid or a mask"
        return None

    def paths(self, variable: Variable) -> set[str]:
        readers = [node for node, _ in self.uses(variable)]
        aliases = [
            node.outputs[0].name
            for node in readers
            if node.op is ops.identity and is_parameter_name(node.outputs[0].name)
        ]
        return {dotted(name) for name in (variable.name, *aliases, *(node.name for node in readers)) if name}

    def matching(self, patterns: Sequence[str | Variable], candidates: Sequence[Variable], what: str) -> list[Variable]:
        return matching(self._graph, patterns, {variable: self.paths(variable) for variable in candidates}, what)


def matching(
    graph: GraphData, patterns: Sequence[str | Variable], paths: Mapping[Variable, set[str]], what: str
) -> list[Variable]:
    """The keys of `paths` that any pattern matches. An exact name picks a float even if it is not among them."""
    if not patterns and not paths:
        raise GraphError(f"the graph has no {what}")
    found = set() if patterns else set(paths)
    for pattern in patterns:
        if not isinstance(pattern, str) or (graph.named(pattern) is not None and is_stored(graph.find(pattern))):
            matched = [graph.find(pattern)]
            if matched[0] not in paths:
                _require_trainable(matched[0])
        else:
            matched = [
                item for item in paths if any(fnmatch.fnmatchcase(path, dotted(pattern)) for path in paths[item])
            ]
        if not matched:
            examples = sorted({path for names in paths.values() for path in names})
            shown = ", ".join(map(repr, examples[:: max(1, len(examples) // 4)]))
            raise GraphError(
                f"{pattern!r} matches none of the graph's {len(paths)} {what}; their paths include {shown}"
            )
        found.update(matched)
    return [variable for variable in graph.variables.values() if variable in found]


def _require_trainable(variable: Variable) -> None:
    if not is_stored(variable) or not dtypes.is_float(variable.dtype):
        raise GraphError(f"expected a stored float tensor, got {variable!r}")
    graph_of(variable).require_changeable(variable)


def _is_learned(node: Node, role: Role) -> bool:
    if node.op.has(Trait.RECURRENT) and role.name in ("hidden", "cell"):
        return False
    if node.op.name == "multiply":  # what multiplies integer levels, or their scale, is a scale too
        return not any(made_by(item, (straight_through, dynamic_quantize), through=ops.cast) for item in node.inputs)
    return role.learned


def is_parameter_name(name: str) -> bool:
    """Whether PyTorch's exporter would call a parameter so."""
    return bool(re.fullmatch(r"(.*\.)?\w*(weight|bias|gamma|beta)\w*|onnx::\w+", name))


def is_uniform(array: Array) -> bool:
    return bool(array.flat[0] == array.flat[-1] and (array == array.flat[0]).all())


def dotted(path: str) -> str:
    return path.replace("/", ".").lstrip(".")
