"""Knows a decoder's inputs, and makes private graphs of it that take little more than token ids."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, UnfreezeError
from unfreeze._util.text import listed
from unfreeze.core import dtypes, sizes
from unfreeze.core.body import BodyGraph
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program, value_of
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, producer, trace_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.control.flow_nodes import cond_node
from unfreeze.passes.copying import Copier
from unfreeze.passes.quantized_weights import is_fixed
from unfreeze.passes.surgery import data_dependent

_ROLES = {"branch": "use_cache", "mask": "mask", "positions": "position", "types": "type_ids"}


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    past: Variable
    present: Variable
    shape: tuple[int, ...]
    """For one sequence, with 0 along `axis`, where it grows."""
    axis: int
    batch_axis: int | None


class Decoder:
    """Making one refuses a graph that is no decoder."""

    def __init__(self, graph: GraphData, head_size: int | None = None) -> None:
        self.graph, self.roles = graph, dict[str, Variable]()
        inputs = [item for item in graph.of_kind("placeholder") if item not in graph.states]
        for item in (item for item in inputs if item is not graph.run_counter):
            role = next((role for role, pattern in _ROLES.items() if pattern in item.name.lower()), "ids")
            if self.roles.setdefault(role, item) is not item:
                raise _refusal(f"it needs both {self.roles[role].name!r} and {item.name!r}")
        ids = self.roles.get("ids")
        if ids is None or ids.dtype.kind != "i" or len(ids.shape or ()) != 2:
            raise _refusal(f"it takes {listed(inputs, 3)}, and not token ids of shape (batch, length)")
        outputs = [item for item in graph.default_outputs() if item not in graph.states.values()]
        scores = [item for item in outputs if dtypes.is_float(item.dtype) and len(item.shape or "btv") == 3]
        if not (scores := [item for item in scores if "logits" in item.name.lower() or outputs == scores[:1]]):
            raise _refusal(f"it gives {listed(outputs, 3)}, and not logits for each token")
        self.logits = scores[0]
        cache = {past: present for past, present in graph.states.items() if past.kind == "placeholder"}
        self.slots = [_slot(past, present, (ids.shape or ())[0], head_size) for past, present in cache.items()]
        if isinstance(length := (ids.shape or ())[1], int):
            raise GraphError(f"the model takes exactly {length} tokens at a time; export it with a dynamic length")
        if not self.slots:
            self._require_causal()

    def _require_causal(self) -> None:
        """Without a cache, only this tells a decoder from an encoder such as BERT."""
        whole = self.without_past(TensorType(dtypes.INT64, (1, 3)))
        program = Program([whole.ids], [whole.logits])
        first, second = (program.evaluate([np.array([[1, 2, last]])])[0][0, :2] for last in (3, 0))
        # Dynamic quantisation lets later tokens change the rounding of earlier ones.
        rounds = any(node.op.name == "dynamic_quantize" for node in program.nodes)
        change = np.abs(first.astype(np.float32) - second).mean() / (np.abs(first).mean() + 1e-9)
        if change > 1e-3 and not (rounds and "logits" in self.logits.name):
            raise _refusal("its tokens see those after them, as in an encoder")

    def without_past(self, declared: TensorType, fed: Container[Variable] = ()) -> Specialised:
        """The stored tensors in `fed` become inputs."""
        graph = GraphData()
        ids = graph.add_placeholder("ids", declared)

        def empty(slot: Slot) -> Variable:
            shape: list[Any] = [ops.size(ids, 0) if a == slot.batch_axis else n for a, n in enumerate(slot.shape)]
            return ops.broadcast_to(graph.literal(np.zeros((), slot.past.dtype)), shape)

        return self.specialised(ids, [empty(slot) for slot in self.slots], None, fed)

    def specialised(
        self, ids: Variable, pasts: Sequence[Variable], seen: Variable | None, fed: Container[Variable] = ()
    ) -> Specialised:
        """Copies the model to the graph of `ids`, which follow `seen` tokens. No row may be padded in front."""
        graph = trace_of(ids)
        assert isinstance(graph, GraphData)
        rows, length, start = ops.size(ids, 0), ops.size(ids, 1), 0 if seen is None else seen
        derived: Mapping[str, Callable[[], Any]] = {
            "ids": lambda: ids,
            "mask": lambda: ops.broadcast_to(graph.literal(np.ones((), np.int64)), [rows, length + start]),
            "positions": lambda: ops.broadcast_to(ops.iota(length) + start, [rows, length]),
            "types": lambda: ops.zeros_like(ids),
            "branch": lambda: graph.literal(np.array([seen is not None])),
        }
        copier = _Inliner(self.graph, graph, "model/")
        copier.twins = {item: ops.cast(derived[role](), item.dtype) for role, item in self.roles.items()}
        copier.twins |= {slot.past: past for slot, past in zip(self.slots, pasts, strict=True)}
        outputs = [self.logits, *(slot.present for slot in self.slots)]
        nodes = nodes_between((), outputs)
        for item in filter(is_stored, leaves(nodes, outputs)):
            name, array = f"model/{item.name}", array_of(item)
            if item in fed:
                copier.twins[item] = graph.add_placeholder(name, TensorType(array.dtype, array.shape))
            else:
                copier.twins[item] = graph.add_stored(name, item.kind, array)
        try:
            for node in nodes:
                copier.add_node(node)
        except UnfreezeError as error:
            raise _refusal(f"its inputs are not what their names say ({str(error).splitlines()[0]})") from None
        logits, *presents = (copier.twins[item] for item in outputs)
        return Specialised(graph, ids, logits, list(pasts), presents)


def _refusal(cause: str) -> GraphError:
    return GraphError(f"the model is no text decoder, as {cause}. Export a causal language model, or use unfreeze run")


def _slot(past: Variable, present: Variable, batch: Any, head_size: int | None) -> Slot:
    shape = past.shape or ()
    open_axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    batch_axis = next((axis for axis in open_axes if shape[axis] == batch), None)
    others = [axis for axis in open_axes if axis != batch_axis]
    growing = [axis for axis in others if len(others) == 1 or re.search("seq|past|len", str(shape[axis]))]
    if len(growing) != 1 or (len(others) > 1 and not (head_size and others[1:] == [len(shape) - 1])):
        raise GraphError(f"cannot tell along which axis the cache {past!r} grows; give its other axes fixed sizes")
    known = {growing[0]: 0, batch_axis: 1}
    whole = (known.get(axis, size if isinstance(size, int) else head_size or 0) for axis, size in enumerate(shape))
    return Slot(past, present, tuple(whole), growing[0], batch_axis)


class _Inliner(Copier):
    """Copies only the branch that is taken."""

    def add_node(self, node: Node) -> None:
        if node.op is cond_node and is_fixed(predicate := self.twins[node.inputs[0]]):
            body = node.attributes["then" if value_of(predicate).item() else "otherwise"]
            results = body.replay(self.target, [self.twins[item] for item in node.operands[1]])
            self.twins.update(zip(node.outputs, results, strict=True))
        else:
            super().add_node(node)


@dataclass
class Specialised:
    """A private graph that shares the model's arrays, so that it sees their changes, and can train them."""

    graph: GraphData
    ids: Variable
    logits: Variable
    pasts: list[Variable]
    presents: list[Variable]

    def hidden(self) -> Variable:
        """What the last layer reads for each token, or else the logits themselves."""
        data, x = data_dependent(self.graph.nodes), self.logits
        while (node := producer(x)) is not None and (read := [item for item in node.inputs if item in data]):
            x = read[0]
            if node.op.has(Trait.CONTRACTS | Trait.HOLDS_WEIGHTS):
                break
        for _ in range(_STEPS_BEFORE_A_HEAD):
            needs = leaves(nodes_between([x], [self.logits]), [self.logits])
            is_cut = all(item is x or is_stored(item) or _is_weight(item) for item in needs)
            if is_cut and len(x.shape or ()) == 3 and dtypes.is_float(x.dtype):
                return x
            if (node := producer(x)) is None:
                break
            x = node.inputs[0]
        return self.logits

    def head(self, hidden: Variable, rows: Variable) -> Variable:
        """The logits, in float32, of `rows` that stand for `hidden`. They may be in the body of a loop."""
        trace, twins = trace_of(rows), {hidden: rows}
        lift = trace.lift if isinstance(trace, BodyGraph) else lambda item: item
        for node in nodes_between([hidden], [self.logits]):
            operands = map_operands(lambda item: twins[item] if item in twins else lift(item), node.operands)
            twins.update(zip(node.outputs, trace.apply(node.op, operands, node.attributes), strict=True))
        return ops.cast(twins[self.logits], dtypes.FLOAT32)


_STEPS_BEFORE_A_HEAD = 8


def _is_weight(x: Variable) -> bool:
    return x.kind == "placeholder" and x.name.startswith("model/")


def any_ids(rows: int | None, length: int | None) -> TensorType:
    return TensorType(dtypes.INT64, tuple(sizes.symbol() if size is None else size for size in (rows, length)))
