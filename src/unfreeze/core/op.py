"""What an op is: a primitive with a NumPy kernel and rules, or a composite written with other ops."""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from unfreeze._util import limits
from unfreeze._util.building import lazy
from unfreeze._util.errors import OpError
from unfreeze.core import allowance, assumptions, dtypes, sizes
from unfreeze.core.assumptions import UndecidedError, require_countable
from unfreeze.core.boxes import Box, unbox
from unfreeze.core.coercion import coerce, find_trace
from unfreeze.core.dtypes import Array
from unfreeze.core.registry import OPS, built_in
from unfreeze.core.schema import Schema
from unfreeze.core.traits import NO_TRAITS, Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Node,
    Operands,
    Trace,
    Variable,
    array_of,
    flatten,
    map_operands,
    trace_of,
    type_of,
)

P = ParamSpec("P")
TypeRule: TypeAlias = Callable[..., Any]
"""`(*operand types, **attributes)` -> the result's TensorType, or a tuple of them."""
GradientRule: TypeAlias = Callable[..., Any]
"""`(cotangent, result, *operands, **attributes)` -> a gradient or None for each operand, or the first few."""

_Rule: TypeAlias = Callable[[Operands, Attributes], tuple[TensorType, ...]]

_answers: ContextVar[dict[Hashable, tuple[TensorType, ...]] | None] = ContextVar("answers", default=None)
_MOST_ANSWERS = 2**12
_FREE_TO_READ = Trait.ARRANGES | Trait.LOOKS_UP
_PROBED_RANKS = range(7)
_NEGLIGIBLE_BYTES = 2**12


@contextmanager
def remembering_types() -> Iterator[None]:
    """Models repeat their layers, and composites their arithmetic on sizes, so most questions of types come again."""
    token = _answers.set({})
    try:
        yield
    finally:
        _answers.reset(token)


def no_gradient(*args: Any, **attributes: Any) -> None:
    """The gradient rule of an op that is flat wherever it is differentiable."""


class Op(ABC):
    def __init__(
        self, function: Callable[..., Any], gradient: GradientRule | None, broadcasts: bool, traits: Trait = NO_TRAITS
    ) -> None:
        self.name: str = function.__name__
        self.function = function
        self.gradient = gradient
        self.broadcasts = broadcasts
        """If true, the gradient rule may return broadcast shapes, and autodiff sums them back."""
        self.traits = traits
        functools.update_wrapper(self, function)
        self._register()

    def _register(self) -> None:
        assert self.name not in OPS, f"two ops are named {self.name}"
        OPS[self.name] = self

    @lazy
    def schema(self) -> Schema:
        return Schema(self.function)  # built on first use, which keeps importing the catalogue quick

    def has(self, traits: Trait) -> bool:
        """Whether it has any of `traits`."""
        return bool(self.traits._value_ & traits._value_)  # several times quicker than the flags' own `&`

    @property
    def family(self) -> str:
        """The name of the catalogue's file that defines it. Empty for a user's op."""
        module = self.function.__module__
        return module.rpartition(".")[2] if module.startswith("unfreeze.ops.") else ""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return built_in, (self.name,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            raw, attributes = self.schema.bind(args, kwargs)
            trace = find_trace(raw)
            operands = coerce(self.schema, raw, trace or EagerTrace())
        except OpError as error:
            raise OpError(f"{self.name}: {error}") from None
        if trace is not None:
            results: Sequence[Any] = trace.apply(self, operands, attributes)
        else:
            with self.explaining_errors(operands):
                arrays = map_operands(array_of, operands)
                results = [unbox(owned(result, flatten(arrays))) for result in self.evaluate(arrays, attributes)]
        return tuple(results) if self.schema.returns_many else results[0]

    @contextmanager
    def explaining_errors(self, operands: Operands, node: Node | None = None) -> Iterator[None]:
        """Adds the op, its node and its operands to an error raised by a rule or kernel."""
        try:
            yield
        except OpError as error:
            named = flatten(node.operands if node else operands)
            lines = [
                f"\n  {role.name}{f' = {variable.name!r}' if variable.name else ''}: "
                f"{type_of(item) if isinstance(item, Variable) else TensorType.of(item)}"
                for (role, item), variable in zip(self.schema.paired(operands), named, strict=True)
            ]
            raise type(error)(f"{node or self.name}: {error}{''.join(lines)}") from None

    def _check_dtypes(self, types: Operands) -> None:
        first = None
        for role, item in self.schema.paired(types):
            role.check(item)
            if role.shared:
                first = first or (role.name, item.dtype)
                if item.dtype != first[1]:
                    raise OpError(
                        f"expected {role.name} to be {first[1]} like {first[0]}, got {item.dtype}; use ops.cast"
                    )

    def infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        """The types of the results. Raises OpError if the operands or attributes do not fit."""
        return self._remembered(self._checked_types, types, attributes)

    def _remembered(self, rule: _Rule, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        if (answers := _answers.get()) is None or not self._has_plain_rules or assumptions.are_recorded():
            return rule(types, attributes)
        key = (rule, types, *attributes.items())
        if (results := answers.get(key)) is None:
            newest = sizes.newest_symbol
            results = rule(types, attributes)
            if sizes.newest_symbol is newest:  # or else two unknown sizes would count as equal
                if len(answers) >= _MOST_ANSWERS:
                    answers.clear()
                answers[key] = results
        return results

    @lazy
    def _has_plain_rules(self) -> bool:
        """A user's op may answer otherwise next time, and a body is too large to keep."""
        return bool(self.family) and self.schema.has_plain_attributes

    def _checked_types(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        self._check_dtypes(types)
        try:
            results = self._infer(types, attributes)
        except UndecidedError:
            return self._infer_dtypes(types, attributes)
        for result in results:
            require_countable(result.sizes or ())
        return results

    def _infer_dtypes(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        """The results' dtypes alone, so that no rule has to handle unknown ranks itself."""
        try:
            probes = self._probes(types, attributes)
            if (first := next(probes, None)) is None:
                raise UndecidedError
            # What is a scalar for operands of several ranks is one for all, as a sum over every axis is.
            others = list(itertools.islice(probes, 2)) if any(result.sizes == () for result in first) else []
            return tuple(
                TensorType(result.dtype, () if others and all(x[place].sizes == () for x in (first, *others)) else None)
                for place, result in enumerate(first)
            )
        except UndecidedError:
            shared = [item.dtype for role, item in self.schema.paired(types) if role.shared]
            if not shared or self.schema.returns_many:
                raise OpError("expected operands of known rank; declare one with set_shape") from None
            return (TensorType(shared[0], None),)

    def _probes(self, types: Operands, attributes: Attributes) -> Iterator[tuple[TensorType, ...]]:
        """The results for stand-ins of each rank that fits. Some rules need sizes that are numbers."""

        def stand_in(x: TensorType, rank: int, size: int | None) -> TensorType:
            shape = [None] * rank if x.sizes is None else x.sizes
            if x.containers or x.contents is not None:
                return x
            return x.with_shape([n if isinstance(n, int) else size or n or sizes.symbol() for n in shape])

        fitted, is_rank_open = set[int](), any(item.sizes is None and not item.containers for item in flatten(types))
        for size, rank in itertools.product((None, 2, 1), _PROBED_RANKS):
            if rank not in fitted and (is_rank_open or not fitted):
                with suppress(UndecidedError, OpError):
                    operands = map_operands(functools.partial(stand_in, rank=rank, size=size), types)
                    results = self._infer(operands, attributes)
                    fitted.add(rank)
                    yield results

    @abstractmethod
    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]: ...

    @abstractmethod
    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        """Checks the operands and computes with NumPy. The results may be views of the operands."""

    def _as_tuple(self, result: Any) -> tuple[Any, ...]:
        return tuple(result) if self.schema.returns_many else (result,)


class Primitive(Op):
    def __init__(
        self,
        kernel: Callable[..., Any],
        types: TypeRule,
        gradient: GradientRule | None,
        broadcasts: bool,
        on_sizes: Callable[..., Any] | bool,
        traits: Trait = NO_TRAITS,
    ) -> None:
        super().__init__(kernel, gradient, broadcasts, traits)
        self._types = types
        self._on_sizes = kernel if on_sizes is True else on_sizes or None

    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        results = self._as_tuple(self._types(*types, **attributes))
        if len(results) == 1 and results[0].contents is None and results[0].can_have_contents:
            return (TensorType(results[0].dtype, results[0].sizes, self._contents(types, attributes, results[0])),)
        return results

    def _contents(self, types: Operands, attributes: Attributes, result: TensorType) -> tuple[sizes.Size, ...] | None:
        if any(item.contents is None for item in flatten(types)):
            return None
        arrays = map_operands(TensorType.contents_array, types)
        symbolic = [role for role, array in self.schema.paired(arrays) if array.dtype == object]
        if not symbolic:
            return TensorType.of(self._compute(arrays, attributes, (result,))[0]).contents
        could_wrap = result.dtype.kind != "b" and (result.dtype.kind == "u" or result.dtype.itemsize < 4)
        if self._on_sizes is None or could_wrap or not all(role.shared for role in symbolic):
            return None
        items = np.asarray(self._on_sizes(*arrays, **attributes), object).ravel()
        if any(item is None for item in items):
            return None
        return tuple(item if isinstance(item, sizes.Polynomial) else int(item) for item in items)

    def _compute(self, arrays: Operands, attributes: Attributes, types: Sequence[TensorType]) -> tuple[Any, ...]:
        """Kernels that do arithmetic never see a narrow float, and none has to mind the dtype of its results."""
        if any(dtypes.is_narrow_float(array.dtype) for array in flatten(arrays)):
            arrays = tuple(
                map_operands(_at_least_float32, (entry,))[0] if "T" not in role.kinds else entry
                for role, entry in zip(self.schema.roles, arrays, strict=True)
            )
        with np.errstate(all="ignore"):
            results = self._as_tuple(self.function(*arrays, **attributes))
            return tuple(
                result if isinstance(result, Box) else np.asarray(result, type.dtype)
                for result, type in zip(results, types, strict=True)
            )

    def _kernel_types(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        self._check_dtypes(types)
        return self._as_tuple(self._types(*types, **attributes))

    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        types = map_operands(TensorType.of, arrays)
        results = self._remembered(self._kernel_types, types, attributes)
        if (nbytes := sum(map(_known_bytes, results))) > _NEGLIGIBLE_BYTES:
            limits.require_room(nbytes, sum(map(_known_bytes, flatten(types))), self.name)
        if (allowed := allowance.current.get()) is not None:
            allowed.charge(nbytes, 0 if self.has(_FREE_TO_READ) else sum(map(_known_bytes, flatten(types))))
        return self._compute(arrays, attributes, results)


class Composite(Op):
    def expand(self, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        """Runs the body in the trace of `operands`."""
        trace = trace_of(flatten(operands)[0])
        results = self._as_tuple(self.function(*operands, **attributes))
        return tuple(item if isinstance(item, Variable) else trace.literal(np.asarray(item)) for item in results)

    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        operands = map_operands(TypeTrace().stand_in, types)
        return tuple(type_of(result) for result in self.expand(operands, attributes))

    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        operands = map_operands(EagerTrace().literal, arrays)
        self._check_dtypes(map_operands(type_of, operands))
        return tuple(map(array_of, self.expand(operands, attributes)))


class EagerTrace(Trace):
    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        return tuple(map(self.literal, op.evaluate(map_operands(array_of, operands), attributes)))

    def known_vector(self, type: TensorType) -> Variable:
        return Variable(self, "constant", type, array=np.array(type.contents, type.dtype))


class TypeTrace(Trace):
    def stand_in(self, type: TensorType) -> Variable:
        return Variable(self, "placeholder", type)

    def known_vector(self, type: TensorType) -> Variable:
        return Variable(self, "result", type)

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        return tuple(
            Variable(self, "result", result) for result in op.infer(map_operands(type_of, operands), attributes)
        )


def _known_bytes(type: TensorType) -> int:
    count = math.prod(type.sizes or ())
    return count * type.dtype.itemsize if isinstance(count, int) else 0


def _at_least_float32(array: Array) -> Array:
    return array.astype(np.float32) if dtypes.is_narrow_float(array.dtype) else array


def owned(result: Any, others: Sequence[Any]) -> Any:
    """`result` as an array that the caller may write to without changing any of `others`."""
    if isinstance(result, Box):
        return result.holding(None if item is None else owned(item, [item]) for item in result.items)
    if (
        result.flags.writeable
        and result.flags.c_contiguous
        and not any(np.may_share_memory(result, other) for other in _arrays_in(others))
    ):
        return result
    return np.array(result, order="C")


def _arrays_in(values: Iterable[Any]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, Box):
            yield from _arrays_in(value.items)
        elif value is not None:
            yield value


def primitive(
    types: TypeRule,
    gradient: GradientRule | None = None,
    *,
    broadcasts: bool = False,
    on_sizes: Callable[..., Any] | bool = False,
    traits: Trait = NO_TRAITS,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Makes an op of a NumPy kernel.

    `on_sizes` computes the result from object arrays of symbolic sizes, with None for elements it cannot tell;
    True means that the kernel itself can.
    """
    return lambda kernel: Primitive(kernel, types, gradient, broadcasts, on_sizes, traits)


def composite(
    gradient: GradientRule | None = None, *, broadcasts: bool = False, traits: Trait = NO_TRAITS
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Makes an op of a function over other ops. Its body gives values, types and the default gradient."""
    return lambda body: Composite(body, gradient, broadcasts, traits)
