"""The forward pass of a step: a private copy of the graph, in training mode and in at least float32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unfreeze import ops
from unfreeze._util.errors import TrainingError
from unfreeze.api.execution import cut_out
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core.dtypes import Array
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.variable import Variable, graph_of
from unfreeze.core.walk import nodes_between
from unfreeze.ops.nn.tuning import dropout_site
from unfreeze.passes import modes
from unfreeze.passes.casts import in_float32, is_half, widened
from unfreeze.passes.lora import factor_adapters
from unfreeze.passes.masters import multiply_in_float32

_HALVES = {"float16": (2.0**-11, 2.0**-25, 65504.0), "bfloat16": (2.0**-8, 2.0**-134, 255 * 2.0**120)}
"""The relative and the absolute error of rounding to each, and its largest number."""


def _has_narrow_gradients(losses: Sequence[Variable], parameters: Sequence[Variable]) -> bool:
    after = set(parameters)
    for node in nodes_between((), losses):
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    return any(is_half(item) for loss in losses for item in reached_by_gradient(loss) & after)


class Forward:
    """`twins` holds what each variable is in the step, which for a float16 parameter is its master."""

    def __init__(self, feeds: Mapping[Variable, Array], config: TrainingConfig, parameters: Sequence[Variable]) -> None:
        drops = "dropout" in config.training_mode
        counter = graph_of(config.losses[0]).run_counter if drops else None
        self.fed, self.graph, self.twins = cut_out(feeds, [*config.losses, *([] if counter is None else [counter])])
        self.graph.origin = graph_of(config.losses[0]).origin.for_copy()
        factor_adapters(self.graph)
        multiply_in_float32(self.graph)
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
        masters = {self.twins[item]: slots.get(MASTER) for item, slots in config.state.items() if item in self.twins}

        def read(item: Variable, stored: Variable) -> Variable:
            return widened(stored) if (master := masters.get(item)) is None else self._mastered(stored, master)

        self.graph, twins = in_float32(self.graph, [self.twins[loss] for loss in config.losses], read)
        self.twins = {item: twins[twin] for item, twin in self.twins.items() if twin in twins}

    def _mastered(self, stored: Variable, array: Array) -> Variable:
        graph, (relative, absolute, _) = graph_of(stored), _HALVES[stored.dtype.name]
        master = graph.add_stored(graph.fresh_name(f"{stored.name}/{MASTER}"), "parameter", array)
        # Where the parameter is not its master rounded, someone has written to it since the last step.
        rounded = widened(stored)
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
