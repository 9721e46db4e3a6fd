"""What a rule sees of an operator, and the table of rules."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.importing.effects import Effects, Outcome, Value
from unfreeze.formats.importing.nodes import ForeignNode, Rule, RuleTable
from unfreeze.formats.tflite import tensors
from unfreeze.formats.tflite.flat import Record
from unfreeze.formats.tflite.quantities import Scaling


class Takes(enum.Enum):
    """In which form a rule gets quantised inputs. Floats that it gives for a quantised output are rounded to that."""

    REALS = enum.auto()
    LEVELS = enum.auto()
    """The integers if inputs and outputs have one scale, and else the reals. For ops that only move or pick values."""
    RAW = enum.auto()
    """Always the integers, and handles too."""
    QUANTITIES = enum.auto()


class Entry(NamedTuple):
    rule: Rule
    takes: Takes
    keeps_scale: bool
    """Whether LiteRT expects the output to have the scale of the input."""


RULES: RuleTable[str, Entry] = RuleTable(f"{__package__}.rules")


def rule(*op_types: str, takes: Takes = Takes.REALS, keeps_scale: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.register(*op_types)(Entry(function, takes, keeps_scale or takes is Takes.LEVELS))
        return function

    return register


class Scope(Protocol):
    """One call of a subgraph."""

    effects: Effects

    @property
    def graph(self) -> GraphData: ...
    @property
    def current(self) -> GraphData: ...
    @property
    def resources(self) -> dict[Any, Any]: ...
    def tensor(self, index: int) -> Record: ...
    def scaling(self, index: int) -> Scaling | None: ...
    def set_state(self, index: int, value: Variable) -> None: ...
    def call(self, subgraph: int, inputs: Sequence[Value], effects: Effects) -> Outcome: ...
    def unchanged_by(self, subgraph: int) -> list[int]: ...
    def ops_of(self, subgraph: int) -> list[str]: ...
    def initialize(self, subgraph: int) -> None: ...


ACTIVATIONS: list[Callable[[Any], Any]] = [lambda x: x, ops.relu, lambda x: ops.clip(x, -1, 1), ops.relu6, ops.tanh]
# They choose among kernels, or repeat what the tensors say.
_MEANINGLESS = {
    *("asymmetric_quantize_inputs", "quantized_bias_type", "pot_scale_int16", "depth_multiplier", "values_count"),
    *("in_data_type", "out_data_type", "output_type", "out_type", "idx_out_type", "key_dtype", "value_dtype"),
}


class Source(ForeignNode):
    """`node["stride_w"]` is an option. Where a file has none, each is 0, as in LiteRT."""

    def __init__(self, op_type: str, name: str, operator: Record, scope: Scope) -> None:
        options = operator.builtin_options or operator.builtin_options2
        self._options = options
        super().__init__(op_type, {key: getattr(options, key) for key in options.layout.fields} if options else {})
        self.name, self.scope = name, scope
        self.inputs: list[int] = operator.inputs.tolist()
        self.outputs: list[int] = operator.outputs.tolist()
        self.custom_options: bytes = operator.custom_options.tobytes()

    def _value(self, name: str) -> Any:
        value = self.attributes[name]
        return value.tolist() if isinstance(value, np.ndarray) else value

    def __getitem__(self, name: str) -> Any:
        return self.get(name, 0)

    def unread(self) -> list[str]:
        return [
            name
            for name in super().unread()
            if name not in _MEANINGLESS
            and not np.array_equal(self.attributes[name], self._options.layout.fields[name].default)
        ]

    def literal(self, value: Any, dtype: Any = None) -> Variable:
        return self.scope.current.literal(np.asarray(value, dtype))

    def dtype(self, place: int = 0) -> DType:
        """That of an output."""
        return tensors.dtype_of(self.scope.tensor(self.outputs[place]))

    def encoded(self, x: Any, index: int) -> Any:
        """`x` as the tensor `index` holds it."""
        dtype = tensors.dtype_of(self.scope.tensor(index))
        if dtypes.is_float(x.dtype) and (scaling := self.scope.scaling(index)) is not None:
            return scaling.to_levels(x, dtype)
        return as_dtype(ops.round(x) if dtypes.is_float(x.dtype) and dtype.kind in "iu" else x, dtype)

    def activation(self, allows_tanh: bool = False) -> Callable[[Any], Any]:
        """LiteRT applies a fused tanh only in recurrent layers."""
        number = self["fused_activation_function"]
        if not 0 <= number < len(ACTIVATIONS) - (not allows_tanh):
            raise NotImplementedError(f"the fused activation number {number} is not supported")
        return ACTIVATIONS[int(number)]

    def padding(self) -> Any:
        if self["padding"] not in (0, 1):
            raise ValueError(f"expected the padding SAME or VALID, got number {self['padding']}")
        return 0 if self["padding"] else "same"
