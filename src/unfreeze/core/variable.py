"""Variables, the nodes that connect them, and the traces that own them."""

from __future__ import annotations

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, cast

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze._util.hooks import hook
from unfreeze.core import mapped, residency, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.registry import OPS
from unfreeze.core.types import TensorType

if TYPE_CHECKING:
    from unfreeze.core.graph import GraphData
    from unfreeze.core.op import Op
    from unfreeze.core.public_node import Node as PublicNode

Kind: TypeAlias = Literal["placeholder", "parameter", "constant", "result"]
Operands: TypeAlias = tuple[Any, ...]
"""One entry for each operand of an op: an item, a tuple of items, or None for one left out."""
Attributes: TypeAlias = Mapping[str, Any]

_serials = itertools.count()


def skip_serials(past: int) -> None:
    """What is made from now on must come after what was loaded from another process."""
    global _serials
    if next(_serials) <= past:
        _serials = itertools.count(past + 1)


def flatten(operands: Operands) -> list[Any]:
    return [
        item for entry in operands for item in (entry if isinstance(entry, tuple) else (entry,)) if item is not None
    ]


def map_operands(function: Callable[[Any], Any], operands: Operands) -> Operands:
    return tuple(
        [
            None if entry is None else tuple(map(function, entry)) if isinstance(entry, tuple) else function(entry)
            for entry in operands
        ]
    )


class Trace(ABC):
    """What calling an op on variables means: add a node, compute at once, infer types only, or lower to loops."""

    def __init__(self) -> None:
        self.serial = next(_serials)

    @abstractmethod
    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]: ...

    def literal(self, array: Array) -> Variable:
        """A variable for a number or array that was passed straight to an op."""
        return Variable(self, "constant", TensorType.of(array), array=array)

    def known_vector(self, type: TensorType) -> Variable | None:
        """Sizes whose `contents` are known, without the ops that join them. A graph keeps those: shapes may change."""
        return None

    def lift(self, variable: Variable) -> Variable:
        """`variable` as one of this trace. Only the body of a branch or loop takes those of other traces."""
        return variable

    def random_seed(self, seed: int | None) -> Variable:
        """An int64 scalar for a random op that was given no variable as its seed."""
        return self.literal(wrapped_seed(int.from_bytes(os.urandom(8)) if seed is None else seed))

    def locate_size(self, name: str) -> tuple[Variable, int] | None:
        """A variable and one of its axes whose size goes by `name`."""
        return None

    def graph_of(self, variable: Variable) -> GraphData:
        raise GraphError("this variable exists only inside an op, and belongs to no graph")


class Removed(Trace):
    """Owns the variables that an edit took out of their graph."""

    def graph_of(self, variable: Variable) -> GraphData:
        raise GraphError(f"{variable.name!r} was removed from its graph")

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        name = next(item.name for item in flatten(operands) if item.name)
        raise GraphError(f"{op.name}: {name!r} was removed from its graph")


open_body: ContextVar[Trace | None] = ContextVar("open_body", default=None)
"""The body of the innermost branch or loop whose Python function is being traced."""


def wrapped_seed(seed: int) -> Array:
    return np.array((seed + 2**63) % 2**64 - 2**63, np.int64)


class Node:
    """One application of an op."""

    __slots__ = ("attributes", "inputs", "name", "op", "operands", "outputs", "serial")

    def __init__(self, op: Op, operands: Operands, attributes: Attributes, name: str) -> None:
        self.op, self.operands, self.attributes, self.name = op, operands, attributes, name
        self.inputs: list[Variable] = flatten(operands)
        self.outputs: tuple[Variable, ...] = ()
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"{self.op.name} node {self.name or self.outputs[0].name!r}"

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for slot, value in state[1].items():
            setattr(self, slot, value)
        for output in self.outputs:
            output._node = self
        skip_serials(self.serial)


def _op_for(op: str, operand: Variable) -> Op:
    """Looked up at each call, because the catalogue is built on top of this module. On bools, `&` is logical."""
    return OPS[op.replace("bitwise_", "logical_") if operand.dtype.kind == "b" else op]


def _operator(op: str, reflected: bool = False) -> Callable[[Variable, Any], Variable]:
    def method(self: Variable, other: Any) -> Variable:
        result: Variable = _op_for(op, self)(*((other, self) if reflected else (self, other)))
        return result

    return method


def _unary_operator(op: str) -> Callable[[Variable], Variable]:
    def method(self: Variable) -> Variable:
        result: Variable = _op_for(op, self)(self)
        return result

    return method


class Variable:
    """A named tensor of a graph. Operators, indexing and `unfreeze.ops` make new variables from it.

    `==` compares identity, so that variables can be keys; `ops.equal` compares elements.
    """

    __slots__ = ("_held", "_kind", "_name", "_node", "_trace", "_type")
    __array_ufunc__ = None  # makes `array + variable` call __radd__

    def __init__(
        self, trace: Trace, kind: Kind, type: TensorType, *, node: Node | None = None, array: Array | None = None
    ) -> None:
        self._trace, self._kind, self._type, self._node, self._held = trace, kind, type, node, array
        self._name = ""

    @property
    def _array(self) -> Array | None:
        """The stored array, made current for the host to read or write. `_held` is the same, but may lag a device."""
        if residency.mirrors and self._held is not None:
            residency.to_host(self._held)
        return self._held

    @_array.setter
    def _array(self, array: Array | None) -> None:
        self._held = array

    @property
    def name(self) -> str:
        return self._name

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """Each size is an int, a name (or a formula over names) or None. The shape is None if the rank is unknown."""
        return None if self._type.sizes is None else tuple(map(sizes.public_size, self._type.sizes))

    @property
    def value(self) -> Array:
        """A read-only snapshot of a parameter or constant, or in an eager graph of anything. Assign to change it."""
        if self._held is None:
            if (eager := getattr(self._trace, "eager", None)) is not None:
                return eager.snapshot(self)  # type: ignore[no-any-return]
            raise GraphError(f"{self.name!r} is a {self.kind}, and only parameters and constants hold a value; use run")
        mapped.require_unchanged([self._held])
        residency.to_host(self._held, may_write=False)
        snapshot = self._held.copy() if self.kind == "parameter" else self._held.view()
        snapshot.flags.writeable = False
        return snapshot

    @value.setter
    def value(self, data: Any) -> None:
        self._graph.assign(self, data)

    def rename(self, name: str) -> Variable:
        self._graph.rename(self, self._graph.scoped(name))
        return self

    @property
    def node(self) -> PublicNode | None:
        """The node that computes this variable, if it is a result."""
        return None if self._node is None else cast("PublicNode", hook("node_view")(self._node))

    @property
    def readers(self) -> list[PublicNode]:
        """The nodes that have this variable among their inputs, in running order."""
        return list(map(hook("node_view"), self._graph.readers(self)))

    def __getstate__(self) -> dict[str, Any]:
        # A graph lists its nodes, and each links its outputs again. Following the links would recurse down the graph.
        left_out = "_node" if hasattr(self._trace, "nodes") else None
        names = ("_array" if slot == "_held" else slot for slot in Variable.__slots__ if slot != left_out)
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for slot, value in ({"_node": getattr(self, "_node", None)} | state).items():
            setattr(self, slot, value)

    @property
    def _graph(self) -> GraphData:
        return self._trace.graph_of(self)

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name!r}: {self._type}>"

    def _repr_html_(self) -> str | None:
        return cast("str | None", hook("variable_html")(self))

    def __getitem__(self, key: Any) -> Variable:
        return cast(Variable, hook("subscript")(self, key))

    def _has_no_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            f"{self.name!r} is a variable and has no data of its own; use graph.run, or .value of a weight"
        )

    __bool__ = __array__ = __float__ = _has_no_data

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or not isinstance(length := self.shape[0], int):
            raise GraphError(f"cannot iterate over {self!r}: expected a first axis of known size")
        return (self[index] for index in range(length))

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _unary_operator("negative"), _unary_operator("abs"), _unary_operator("bitwise_not")


def rank(variable: Variable) -> int:
    """Raises UndecidedError, which puts the rule that asked off until the first feeds arrive."""
    return variable._type.ndim


# `Variable` is public, so what only the library may know of one is read through these.


def labelled(variable: Variable, name: str) -> Variable:
    """Names a new variable of a trace that keeps no table of names."""
    variable._name = name
    return variable


def type_of(variable: Variable) -> TensorType:
    return variable._type


def sizes_of(variable: Variable) -> tuple[sizes.Size, ...]:
    """The shape in the size algebra. Raises UndecidedError as `rank` does."""
    return variable._type.shape


def producer(variable: Variable) -> Node | None:
    return variable._node


def trace_of(variable: Variable) -> Trace:
    return variable._trace


def graph_of(variable: Variable) -> GraphData:
    return variable._graph


def is_stored(variable: Variable) -> bool:
    return variable._held is not None


def stored_value(variable: Variable) -> Array | None:
    """The array itself, and not a snapshot, of a constant or parameter."""
    return variable._array


def array_of(variable: Variable) -> Array:
    """`stored_value` of a variable that is known to have one."""
    array = variable._array
    assert array is not None
    return array


def held_array(variable: Variable) -> Array | None:
    """`stored_value` without fetching it from a device, for code that runs in every step."""
    return variable._held


def is_unnamed(variable: Variable) -> bool:
    """Whether its name is one that the graph made up, and nobody chose."""
    stem = "literal" if variable._node is None else variable._node.op.name
    return bool(re.fullmatch(rf"(.*/)?{stem}(_\d+)?", variable.name))
