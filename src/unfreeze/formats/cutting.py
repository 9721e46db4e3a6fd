"""Reading only part of a file, so that the ops outside it need not be supported.

A reader keeps the nodes that `Cut.needed` names, and makes a placeholder of `Cut.type_of` for each cut input. It may
keep more, or ignore names that it does not know: `finish` cuts whatever is left.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from unfreeze.core import dtypes, editing
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.passes import copying


@dataclass(frozen=True)
class Cut:
    inputs: Mapping[str, TensorType | None] = field(default_factory=dict)
    """The tensors that become placeholders, with their types where those are known."""
    outputs: tuple[str, ...] = ()
    """If there are none, the file's own."""

    def needed(self, outputs: Iterable[str], reads: Callable[[str], Iterable[str]]) -> set[str]:
        """The tensors that `outputs` depend on, and themselves. `reads` gives those that one is computed from."""
        found, pending = set(), list(outputs)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += () if name in self.inputs else reads(name)
        return found

    def type_of(self, name: str, declared: TensorType | None) -> TensorType:
        if (type := self.inputs[name] or declared) is not None:
            return type
        warnings.warn(
            f"the file does not tell the type of {name!r}, so it is taken for float32 of any shape; state another "
            f"as in inputs={{{name!r}: ('int64', (1, 8))}}, or with `convert --input-type`",
            stacklevel=2,
        )
        return TensorType(dtypes.FLOAT32, None)


def finish(graph: GraphData, cut: Cut) -> GraphData:
    inputs = [graph.find(name) for name in cut.inputs]
    outputs = [graph.find(name) for name in cut.outputs] or graph.default_outputs()
    if any(item.kind != "placeholder" for item in inputs):
        return copying.extract(graph, outputs, inputs)
    editing.prune(graph, [*outputs, *inputs])
    graph.outputs = outputs
    return graph
