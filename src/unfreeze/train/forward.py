"""The forward pass of a step: a private copy of the graph, in training mode and in at least float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unfreeze import ops
from unfreeze._util.errors import GraphError, TrainingError
from unfreeze.api.execution import cut_out
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.graph import GraphData
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, map_operands, producer, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.ops.nn.tuning import dropout_site
from unfreeze.passes import modes
from unfreeze.passes.copying import _Transplant
from unfreeze.passes.factoring import factor_adapters

_HALVES = {"float16": (2.0**-11, 2.0**-25, 65504.0), "bfloat16": (2.0**-8, 2.0**-134, 255 * 2.0**120)}
"""The relative and the absolute error of rounding to each, and its largest number."""


def working_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype.name in _HALVES else dtype


def _is_half(x: Variable) -> bool:
    return x.dtype.name in _HALVES


def _has_narrow_gradients(losses: Sequence[Variable], parameters: Sequence[Variable]) -> bool:
    after = set(parameters)
    for node in nodes_between((), losses):
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    return any(_is_half(item) for loss in losses for item in reached_by_gradient(loss) & after)


class Forward:
    """`twins` holds what each variable is in the step, which for a float16 parameter is its master."""

    def __init__(self, feeds: Mapping[Variable, Array], config: TrainingConfig, parameters: Sequence[Variable]) -> None:
        drops = "dropout" in config.training_mode
        counter = graph_of(config.losses[0]).run_counter if drops else None
        self.fed, self.graph, self.twins = cut_out(feeds, [*config.losses, *([] if counter is None else [counter])])
        factor_adapters(self.graph)
        self._masters: dict[Variable, tuple[Variable, Variable]] = {}
        """For the twin of a narrow parameter: where it is stored, and where its master is."""
        if any(MASTER in slots for slots in config.state.values()) or _has_narrow_gradients(config.losses, parameters):
            self._widen(config)
        if counter is not None:
            modes.turn_on_dropout(self.graph, self.twins[counter])
        elif drops and any(node.op is dropout_site for node in self.graph.nodes):
            raise TrainingError("the graph was pruned after this trainer was made; make a new one")
        following = modes.turn_on_norms(self.graph) if "batch_norm" in config.training_mode else {}
        writable = {twin for item, twin in self.twins.items() if item.kind == "parameter" and item not in feeds}
        self._statistics = {old: new for old, new in following.items() if old in writable}

    def _widen(self, config: TrainingConfig) -> None:
        """Small gradients would underflow in float16, and small updates would be rounded away."""
        source, target = self.graph, GraphData()
        target.reserved_names = set(source.variables)
        masters = {self.twins[item]: slots.get(MASTER) for item, slots in config.state.items() if item in self.twins}
        transplant, inputs = _Transplant(source, target, dtype=working_dtype), {}
        for item in source.variables.values():
            if is_stored(item):
                twin = target.add_stored(item.name, item.kind, array_of(item))
                master = masters.get(item)
                transplant.twins[item] = _widened(twin) if master is None else self._mastered(twin, master)
            elif producer(item) is None:
                inputs[item] = target.add_placeholder(item.name, type_of(item))
                transplant.twins[item] = _widened(inputs[item])
        for node in nodes_between((), [self.twins[loss] for loss in config.losses]):
            try:
                transplant.add_nodes([node])
            except GraphError:
                _add_unconverted(target, node, transplant.twins)
        twins = transplant.twins | inputs
        self.graph, self.twins = target, {item: twins[twin] for item, twin in self.twins.items() if twin in twins}

    def _mastered(self, stored: Variable, array: Array) -> Variable:
        graph, (relative, absolute, _) = graph_of(stored), _HALVES[stored.dtype.name]
        master = graph.add_stored(graph.fresh_name(f"{stored.name}/{MASTER}"), "parameter", array)
        # Where the parameter is not its master rounded, someone has written to it since the last step.
        rounded = _widened(stored)
        value: Variable = ops.where(abs(master - rounded) <= abs(rounded) * relative + absolute, master, rounded)
        self._masters[value] = stored, master
        return value

    def writes(self, updates: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
        """All that the step stores, given the next values of the trained twins and of the optimiser's state."""
        writes = {}
        for old, new in {**updates, **self._statistics}.items():
            if old in self._masters:
                stored, master = self._masters[old]
                largest = _HALVES[stored.dtype.name][2]
                writes[master] = ops.minimum(ops.maximum(new, -largest), largest)
                writes[stored] = ops.cast(writes[master], stored.dtype)
            else:
                writes[old] = new
        return writes


def _widened(x: Variable) -> Variable:
    return ops.cast(x, dtypes.FLOAT32) if _is_half(x) else x


def _add_unconverted(graph: GraphData, node: Node, twins: dict[Variable, Variable]) -> None:
    """For an op whose meaning rests on its dtypes, such as a bitcast."""
    operands = map_operands(lambda x: ops.cast(twins[x], x.dtype) if _is_half(x) else twins[x], node.operands)
    with graph.naming_nodes(node.name):
        twins.update(zip(node.outputs, map(_widened, graph.apply(node.op, operands, node.attributes)), strict=True))
