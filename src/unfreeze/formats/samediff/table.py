"""ND4J's argument table. A kernel here is a function over our ops, and its signature says where each argument sits.

Positional parameters are the inputs. Keyword-only ones are read in order from the list that their annotation names:
`I` from the integers, `T` the floats, `B` the bools, `D` the dtypes and `S` the strings. A plural takes the rest of
its list, less what later parameters need. Inputs are always variables of a graph.
"""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.autodiff import reverse
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.nodes import RuleTable
from unfreeze.formats.samediff import catalogue

I: TypeAlias = Annotated[int, "i"]  # noqa: E741
T: TypeAlias = Annotated[float, "t"]
B: TypeAlias = Annotated[bool, "b"]
D: TypeAlias = Annotated[Any, "d"]
S: TypeAlias = Annotated[str, "s"]
MaybeI: TypeAlias = Annotated[int | None, "i"]
MaybeT: TypeAlias = Annotated[float | None, "t"]
MaybeB: TypeAlias = Annotated[bool | None, "b"]
Is: TypeAlias = Annotated[tuple[int, ...], "i", "rest"]
Ts: TypeAlias = Annotated[tuple[float, ...], "t", "rest"]
Arguments: TypeAlias = Mapping[str, Sequence[Any]]
"""The five lists, under their letters."""
F = TypeVar("F", bound=Callable[..., Any])

DTYPE_NAMES = {1: "bool", 3: "float16", 5: "float32", 6: "float64", 7: "int8", 8: "int16", 9: "int32", 10: "int64"}
DTYPE_NAMES |= {11: "uint8", 12: "uint16", 13: "uint32", 14: "uint64", 17: "bfloat16", 50: "string"}


def dtype_of(number: int) -> dtypes.DType:
    """For a dtype that is passed among the integers."""
    if number not in DTYPE_NAMES:
        raise OpError(f"expected one of ND4J's dtype numbers {list(DTYPE_NAMES)}, got {number}")
    return dtypes.as_dtype(DTYPE_NAMES[number])


@dataclass(frozen=True)
class Slot:
    name: str
    letter: str
    takes_rest: bool
    required: bool


class Kernel:
    def __init__(self, function: Callable[..., Any], arguments_of: Callable[..., Any]) -> None:
        self.function, self._arguments_of = function, arguments_of

    @functools.cached_property
    def slots(self) -> list[Slot]:
        hints = typing.get_type_hints(self._arguments_of, include_extras=True)
        return [
            Slot(
                name,
                hints[name].__metadata__[0],
                "rest" in hints[name].__metadata__,
                parameter.default is parameter.empty,
            )
            for name, parameter in inspect.signature(self._arguments_of).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        ]

    def named(self, arguments: Arguments) -> dict[str, Any]:
        """From positions to names. Values past the last slot are dropped, as ND4J's kernels never read them."""
        named: dict[str, Any] = {}
        for letter in "itbds":
            values, slots = list(arguments.get(letter, ())), [slot for slot in self.slots if slot.letter == letter]
            for position, slot in enumerate(slots):
                if slot.takes_rest:
                    count = max(len(values) - len(slots[position + 1 :]), 0)
                    named[slot.name], values = tuple(values[:count]), values[count:]
                elif values:
                    named[slot.name] = values.pop(0)
                elif slot.required:
                    raise OpError(
                        f"expected {letter}_args ({', '.join(slot.name for slot in slots)}), but {slot.name} is missing"
                    )
        return named

    def positional(self, named: Mapping[str, Any]) -> dict[str, list[Any]]:
        """From names to positions. Slots that are not named get their defaults, up to the first default of None."""
        parameters = inspect.signature(self._arguments_of).parameters
        lists: dict[str, list[Any]] = {letter: [] for letter in "itbds"}
        ended = set()
        for slot in self.slots:
            value = named[slot.name] if slot.required or slot.name in named else parameters[slot.name].default
            if value is None:
                ended.add(slot.letter)
            elif slot.letter not in ended:
                lists[slot.letter].extend(value if slot.takes_rest else [value])
        return lists

    def __call__(self, inputs: Sequence[Variable], arguments: Arguments) -> list[Any]:
        """The results: variables, or arrays where they depend on no input."""
        named = self.named(arguments)
        try:
            inspect.signature(self.function).bind(*inputs, **named)
        except TypeError:
            names = [name for name, p in inspect.signature(self.function).parameters.items() if p.kind < p.KEYWORD_ONLY]
            raise OpError(f"expected the inputs ({', '.join(names)}), got {len(inputs)}") from None
        results = self.function(*inputs, **named)
        return list(results) if isinstance(results, list | tuple) else [results]


_KERNELS: RuleTable[tuple[str, bool], Kernel] = RuleTable(f"{__package__}.kernels")


def kernel(*names: str, legacy: bool = False, arguments_of: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Registers a function under main names of the catalogue.

    `legacy` is for the legacy op of a name that a custom op has too, where the two differ. A function that takes
    `**arguments` borrows its slots from `arguments_of`.
    """

    def register(function: F) -> F:
        _KERNELS.register(*((name, legacy) for name in names))(Kernel(function, arguments_of or function))
        return function

    return register


def pull_back(
    function: Callable[..., Any], inputs: Sequence[Variable], cotangents: Sequence[Variable]
) -> list[Variable]:
    """The gradient of `function` for each of its inputs, and zeros for those that are not floats.

    The cotangents go with its first results, and are reshaped or broadcast to them, as ND4J's kernels allow.
    """
    stand_ins = [ops.identity(item) for item in inputs]
    results = function(*stand_ins)
    results = (list(results) if isinstance(results, list | tuple) else [results])[: len(cotangents)]
    seeds = [
        (result, _fitted(ops.cast(g, result.dtype), result)) for result, g in zip(results, cotangents, strict=True)
    ]
    found = reverse.backpropagate(seeds, [item for item in stand_ins if dtypes.is_float(item.dtype)], stand_ins)
    return [found[item] if item in found else ops.zeros_like(item) for item in stand_ins]


def _fitted(cotangent: Variable, result: Variable) -> Any:
    same_count = type_of(ops.size(cotangent)).contents == type_of(ops.size(result)).contents is not None
    return (ops.reshape if same_count else ops.broadcast_to)(cotangent, ops.shape(result))


def slope(function: Callable[..., Any], x: Variable) -> Variable:
    """The derivative of an element-wise function."""
    return pull_back(function, [x], [ops.ones_like(x)])[0]


def backward(name: str, forward: Callable[..., Any], outputs: int | None = None) -> None:
    """Registers a `_bp` kernel that takes the inputs and arguments of `forward`, and then one cotangent.

    It gives the gradients of the first `outputs` inputs, by default of all.
    """

    def derived(first: Variable, *others: Variable, **arguments: Any) -> list[Variable]:
        *inputs, cotangent = first, *others
        if not inputs:
            raise OpError("expected the forward op's inputs and then a gradient, got one input")
        return pull_back(functools.partial(forward, **arguments), inputs, [cotangent])[:outputs]

    kernel(name, arguments_of=forward)(derived)


def lookup(entry: catalogue.Entry) -> Kernel | None:
    return _KERNELS.get((entry.name, entry.is_legacy)) or _KERNELS.get((entry.name, False))
