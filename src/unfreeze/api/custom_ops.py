"""Ops that users define."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, overload

import numpy as np

from unfreeze._util.errors import GradientError, OpError
from unfreeze.api.custom_types import Described, declared_type
from unfreeze.core import dtypes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Composite, Op, Primitive
from unfreeze.core.registry import OPS, USER_OPS
from unfreeze.core.schema import Role, Schema
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Operands, Variable, map_operands

_Function = Callable[..., Any]
_ATTRIBUTE = "a number, string, dtype or None, or a sequence of those"


def _attribute(value: Any) -> Any:
    """Immutable and spelled out in full by `repr`, because the compiler merges calls that look the same."""
    if isinstance(value, list | tuple):
        return tuple(map(_attribute, value))
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value)
    if not (value is None or isinstance(value, bool | int | float | complex | str | np.dtype | np.generic)):
        raise TypeError
    return value.item() if isinstance(value, np.generic) else value


class _UserSchema(Schema):
    """Positional parameters are tensors, and keyword-only ones attributes."""

    def __init__(self, function: _Function, outputs: int) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        operands = [item for item in parameters if item.kind < item.VAR_POSITIONAL]
        attributes = [item for item in parameters if item.kind is item.KEYWORD_ONLY]
        if not operands or len(operands) + len(attributes) < len(parameters):
            raise OpError(f"{function.__name__}: expected at least one tensor parameter, and no *args or **kwargs")
        shown = {item.name: item.replace(annotation=_ATTRIBUTE) for item in parameters}
        self._parameters = shown  # type: ignore[assignment]
        self.defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
        self._positional = [item.name for item in operands]
        self._converters = {item.name: _attribute for item in attributes}
        self.roles = [Role(shared=False, name=item.name, optional=item.default is None) for item in operands]
        self.returns_many = outputs > 1


class _UserOp(Op):
    """Stays out of the registry, so a name can be defined again; nodes keep the definition that they were made with."""

    def define(self, gradient: _Function | None, outputs: int) -> None:
        self.schema = _UserSchema(self.function, outputs)
        self._outputs, self._rule = outputs, gradient
        self.gradient = None if gradient is None else self._checked_gradient
        USER_OPS[self.name] = self

    def _register(self) -> None:
        if self.name in OPS:
            raise OpError(f"{self.name!r} is the name of a built-in op; give yours another")

    def __reduce__(self) -> str:
        return self.function.__qualname__  # by reference, like a function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Python numbers take the dtype of the first float operand, and beside a variable, float arrays do too."""
        try:
            operands, attributes = self.schema.bind(args, kwargs)
            variables: list[Any] = [item for item in operands if isinstance(item, Variable)]
            typed: list[Any] = variables or [item for item in operands if isinstance(item, np.ndarray | np.generic)]
            dtype = next((item.dtype for item in typed if dtypes.is_float(item.dtype)), None)

            def weak(item: Any) -> bool:
                if item is None or isinstance(item, Variable):
                    return False
                return type(item) in (int, float) or (bool(variables) and dtypes.is_float(dtypes.as_array(item).dtype))

            if dtype is not None:
                operands = tuple(dtypes.convert(item, dtype) if weak(item) else item for item in operands)
        except ValueError as error:
            raise OpError(f"{self.name}: {error}") from None
        return super().__call__(*operands, **attributes)

    def _as_tuple(self, result: Any) -> tuple[Any, ...]:
        if self._outputs == 1:
            if result is None or isinstance(result, tuple):
                raise OpError(f"expected one result, got {type(result).__name__}; declare several with outputs=")
            return (result,)
        if not isinstance(result, tuple | list) or len(result) != self._outputs:
            raise OpError(f"expected a tuple of {self._outputs} results")
        return tuple(result)

    def _checked_gradient(self, cotangent: Any, result: Any, *operands: Any, **attributes: Any) -> tuple[Any, ...]:
        assert self._rule is not None
        given = self._rule(cotangent, result, *operands, **attributes)
        parts = tuple(given) if isinstance(given, tuple | list) else (given,)
        if len(parts) != len(operands):
            raise GradientError(
                f"the gradient of {self.name}: expected a variable or None for each of {len(operands)} operands, "
                f"got {len(parts)}"
            )
        for role, operand, part in zip(self.schema.roles, operands, parts, strict=True):
            if operand is None or part is None or not dtypes.carries_gradient(operand.dtype):
                continue
            if not isinstance(part, Variable) or part.dtype != operand.dtype:
                raise GradientError(
                    f"the gradient of {self.name}: expected a {operand.dtype} variable for {role.name}, got {part!r}"
                )
        return parts


class UserComposite(_UserOp, Composite):
    pass


class UserKernel(_UserOp, Primitive):
    def __init__(self, kernel: _Function, returns: _Function) -> None:
        super().__init__(kernel, self._declared, None, True, False)
        self._returns = returns

    def _declared(self, *types: TensorType | None, **attributes: Any) -> Any:
        answer = self._returns(*map_operands(Described, types), **attributes)
        return tuple(map(declared_type, self._as_tuple(answer))) if self._outputs > 1 else declared_type(answer)

    def _infer_dtypes(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        """The rule asked about an open size or rank. Trial shapes tell the dtypes, and the rest waits for the feeds."""
        for size, rank in itertools.product((1, 2, 3, 4, 12), range(7)):

            def trial(type: TensorType, size: int = size, rank: int = rank) -> TensorType:
                shape = [size] * rank if type.sizes is None else type.sizes
                return type.with_shape([entry if isinstance(entry, int) else size for entry in shape])

            with suppress(UndecidedError, ValueError, IndexError, AssertionError):
                return tuple(
                    TensorType(item.dtype, None) for item in self._infer(map_operands(trial, types), attributes)
                )
        raise OpError("expected operands whose sizes the returns rule accepts; declare them with set_shape")

    def _compute(self, arrays: Operands, attributes: Attributes, types: Sequence[TensorType]) -> tuple[Any, ...]:
        results = self._as_tuple(self.function(*map_operands(_read_only, arrays), **attributes))
        # Copies, as the kernel may return a buffer that it writes to again.
        results = tuple(np.array(result, order="C") for result in results)
        for result, declared in zip(results, types, strict=True):
            fits = result.dtype == declared.dtype and result.ndim == declared.ndim
            if not fits or any(
                isinstance(a, int) and a != b for a, b in zip(declared.shape, result.shape, strict=True)
            ):
                raise OpError(
                    f"expected the kernel of {self.name} to return {declared} as its rule declares, "
                    f"got {result.dtype} {result.shape}"
                )
        return results


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


@overload
def op(
    function: _Function, /, *, returns: _Function | None = None, gradient: _Function | None = None, outputs: int = 1
) -> _Function: ...
@overload
def op(
    *, returns: _Function | None = None, gradient: _Function | None = None, outputs: int = 1
) -> Callable[[_Function], _Function]: ...
def op(
    function: _Function | None = None,
    /,
    *,
    returns: _Function | None = None,
    gradient: _Function | None = None,
    outputs: int = 1,
) -> _Function:
    """Makes an op of a function. Its positional parameters are tensors, and its keyword-only ones attributes.

    Without `returns`, the function is written with other ops. With it, the function is a NumPy kernel, and
    `returns(*operands, **attributes)` gives the result's `(dtype, shape)`, or the operand that it is like.
    `gradient(cotangent, result, *operands, **attributes)` is written with ops, and gives a variable or None for each
    operand. With several `outputs`, results, cotangents and what `returns` gives are tuples.
    """
    if not isinstance(outputs, int) or outputs < 1:
        raise OpError(f"expected outputs to be a positive int, got {outputs!r}")
    for name, given in (("the op", function), ("returns", returns), ("gradient", gradient)):
        if given is not None and not callable(given):
            raise OpError(f"expected {name} to be a function, got {given!r}")

    def decorate(body: _Function) -> _Function:
        made = UserComposite(body, None, True) if returns is None else UserKernel(body, returns)
        made.define(gradient, outputs)
        return made

    return decorate if function is None else decorate(function)
