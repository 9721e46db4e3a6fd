"""How the meaning of an ONNX op is written down. The rules themselves are in the modules of `rules/`.

A rule is `function(node, *inputs)`. An input that is left out is None, or takes its default if it is among the last.
It gives a variable, or a tuple of them in which outputs that are not wanted may be None or missing.

- `constant_list(operand)` and `rank(x)` may be called freely: where they cannot answer yet, the node is translated
  when it runs instead. The shapes after such a node are unknown, so prefer ops that take the operand as it is.
- A wrong node raises ValueError, and one that is valid but not supported raises NotImplementedError.
- An op without a rule, or whose rule returns NotImplemented, becomes the function body that ONNX defines for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.nodes import ForeignNode, Rule, RuleTable
from unfreeze.formats.onnx import names

if TYPE_CHECKING:
    from unfreeze.formats.onnx.translation import Scope


class Source(ForeignNode):
    """Attributes are numbers, `str`, arrays, or lists of those. `opset` is the version of the node's own domain."""

    attributes: dict[str, Any]

    def __init__(
        self, scope: Scope, domain: str, op_type: str, attributes: dict[str, Any], outputs: Sequence[str]
    ) -> None:
        super().__init__(op_type, attributes)
        self.scope, self.domain, self.opset = scope, domain, scope.opset(domain)
        self.output_count = len(outputs)
        self._outputs = outputs

    def wants(self, output: int) -> bool:
        """Whether the node has a name for the output at this place."""
        return output < self.output_count and bool(self._outputs[output])

    def axes(self, operand: Variable | None) -> Any:
        """The axes of a reduction, Squeeze or Unsqueeze, which moved from an attribute to an input."""
        return constant_list(operand) if names.takes_axes_as_input(self.op_type, self.opset) else self.get("axes")

    def literal(self, value: Any, dtype: Any = None) -> Variable:
        array = dtypes.as_array(value) if dtype is None else np.asarray(value, dtypes.as_dtype(dtype))
        return self.scope.trace.literal(array)

    def seed(self) -> Variable:
        """The seed for a random op. It follows the attribute `seed`, and moves on with each run and iteration."""
        seed = self.get("seed")
        return self.scope.seed(None if seed is None else int(np.float64(seed).view(np.int64)))


RULES: RuleTable[tuple[str, str], Rule] = RuleTable(f"{__package__}.rules")
"""By domain and op. The standard domain is ""."""
USER_RULES: dict[tuple[str, str], Rule] = {}


def rule(*op_types: str, domain: str = "") -> Callable[[Rule], Rule]:
    return RULES.register(*((domain, op_type) for op_type in op_types))


def lookup(domain: str, op_type: str) -> Rule | None:
    return USER_RULES.get((domain, op_type)) or RULES.get((domain, op_type))
