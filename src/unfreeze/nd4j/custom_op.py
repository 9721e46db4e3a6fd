"""One call of an ND4J op, held as an object that can be checked, rebound, copied and run."""

from __future__ import annotations

import copy
import operator
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.boxes import Box, box, unbox
from unfreeze.core.dtypes import DType
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of, type_of
from unfreeze.engine.reference import Interpreter
from unfreeze.formats.samediff import table
from unfreeze.formats.samediff.settings import seeding
from unfreeze.nd4j.description import resolve


def _as_dtype(spec: Any) -> DType:
    return table.dtype_of(spec) if isinstance(spec, int) else dtypes.as_dtype(spec)


def _as_bool(value: Any) -> bool:
    return (False, True)[(0, 1).index(value)]


class _Generator:
    """What the draws of calls on arrays share, as ND4J's share its global generator."""

    def __init__(self) -> None:
        self.restart(secrets.randbits(63))

    def restart(self, seed: int) -> None:
        self.seed, self.runs = seed, 0

    def stream(self, own_seed: int) -> Any:
        """An op's own seed wins. Otherwise the stream moves on with each call that draws."""
        if own_seed:
            return ops.random_seed(None, own_seed)
        self.runs += 1
        return ops.random_seed(None, int(np.random.default_rng([self.seed % 2**64, self.runs]).integers(2**63)))


_GENERATOR = _Generator()

_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "i": operator.index,
    "t": float,
    "b": _as_bool,
    "d": _as_dtype,
    "s": str.__str__,
}


class DynamicCustomOp:
    """Calls an op by its ND4J name or alias, on arrays or on variables.

    `inputs`, `outputs` and the five argument lists are plain lists, which may be changed between calls. A legacy op
    takes its scalar as a second input or as `t_args[0]`, and a reduction's axes as `i_args`; `legacy=True` picks it
    where a custom op has the same name. With `in_place`, the first result overwrites the first input.
    """

    def __init__(
        self,
        name: str,
        inputs: Iterable[Any] = (),
        outputs: Iterable[Any] | None = None,
        i_args: Iterable[int] = (),
        t_args: Iterable[float] = (),
        b_args: Iterable[bool] = (),
        d_args: Iterable[Any] = (),
        s_args: Iterable[str] = (),
        *,
        in_place: bool = False,
        legacy: bool = False,
    ) -> None:
        self._entry, self._kernel = resolve(name, legacy)
        if isinstance(inputs, np.ndarray | Variable) or isinstance(outputs, np.ndarray):
            raise OpError(f"{self.name}: expected inputs and outputs as lists, got a single tensor")
        self.inputs, self.outputs = list(inputs), [] if outputs is None else list(outputs)
        self.i_args, self.t_args, self.b_args = list(i_args), list(t_args), list(b_args)
        self.d_args, self.s_args = list(d_args), list(s_args)
        self.in_place = in_place

    @property
    def name(self) -> str:
        """The op's main name."""
        return self._entry.name

    def __repr__(self) -> str:
        lists = "".join(
            f", {letter}_args={values}" for letter in "itbds" if (values := getattr(self, f"{letter}_args"))
        )
        return f"<DynamicCustomOp {self.name!r} on {len(self.inputs)} inputs{lists}>"

    def copy(self) -> DynamicCustomOp:
        """A call with lists of its own, which hold the same tensors."""
        lists = self.inputs, self.outputs, self.i_args, self.t_args, self.b_args, self.d_args, self.s_args
        return DynamicCustomOp(self.name, *lists, in_place=self.in_place, legacy=self._entry.is_legacy)

    __copy__ = copy

    def validate(self) -> None:
        """Raises OpError unless the inputs, arguments and outputs fit the op. Computes nothing."""
        self._types()

    def output_dtypes(self) -> list[DType]:
        return [result.dtype for result in self._types()]

    def output_shapes(self) -> list[tuple[int | str | None, ...] | None]:
        """A size that depends on the data is None."""
        return [result.shape for result in self._types()]

    def execute(self) -> list[Any]:
        """On arrays, computes the results, and writes them into `outputs` if given. On variables, adds the nodes."""
        graph, on_variables = self._graph()
        results: list[Variable] = []
        with graph.keeping_only(results):
            results.extend(self._build(graph, on_variables, _GENERATOR))
        if on_variables:
            return results
        arrays = Interpreter(Program((), results))([])
        targets = self._targets()
        self._check_targets([TensorType.of(array) for array in arrays])
        if self.name == "set_seed":
            _GENERATOR.restart(int(np.asarray(arrays[0])))
        for target, array in zip(targets, arrays, strict=False):
            target[...] = array
        return [*targets, *map(unbox, arrays[len(targets) :])]

    def _graph(self) -> tuple[GraphData, bool]:
        variable = next((item for item in self.inputs if isinstance(item, Variable)), None)
        return (GraphData(), False) if variable is None else (graph_of(variable), True)

    def _types(self) -> list[Variable]:
        graph, on_variables = self._graph()
        with graph.keeping_only([]):
            return self._build(graph, on_variables, copy.copy(_GENERATOR))

    def _targets(self) -> list[Any]:
        return self.inputs[:1] + self.outputs[1:] if self.in_place else self.outputs

    def _arguments(self) -> dict[str, list[Any]]:
        arguments = {}
        for letter, convert in _CONVERTERS.items():
            values = getattr(self, f"{letter}_args")
            try:
                arguments[letter] = [convert(value) for value in values]
            except (TypeError, ValueError):
                kind = {"i": "integers", "t": "floats", "b": "bools", "d": "dtypes", "s": "strings"}[letter]
                raise OpError(f"expected {letter}_args to be {kind}, got {values!r}") from None
        return arguments

    def _variable(self, graph: GraphData, item: Any, is_list: bool = False) -> Any:
        if (callable(item) and self.name == "While") or (item is None and self.name == "merge"):
            return item
        if isinstance(item, Variable):
            return graph.find(item) if item.name else graph.adopt(item)
        if is_list and isinstance(item, list):
            first = next((np.asarray(part).dtype for part in item if part is not None), dtypes.FLOAT32)
            item = box(item, dtypes.as_dtype(first), ("list",))
        value: Any = item if isinstance(item, Box) else dtypes.as_array(item)
        return graph.adopt(graph.literal(value))

    def _build(self, graph: GraphData, on_variables: bool, generator: _Generator) -> list[Variable]:
        if on_variables and (self.outputs or self.in_place):
            raise OpError(f"{self.name}: expected neither outputs nor in_place with variables, which hold no memory")
        takes_list = self.name.endswith("_list") and self.name != "create_list"
        try:
            inputs = [self._variable(graph, item, takes_list and not number) for number, item in enumerate(self.inputs)]
            with seeding(None) if on_variables else seeding(generator.stream, generator.seed):
                results = [self._variable(graph, item) for item in self._kernel(inputs, self._arguments())]
        except UndecidedError:
            raise OpError(f"{self.name}: expected inputs whose ranks and fixed sizes are declared") from None
        except (ValueError, NotImplementedError) as error:
            raise (type(error) if isinstance(error, OpError) else OpError)(f"{self.name}: {error}") from None
        self._check_targets([type_of(result) for result in results])
        return results

    def _check_targets(self, results: list[TensorType]) -> None:
        targets = self._targets()
        if self.outputs and len(targets) != len(results):
            raise OpError(f"{self.name}: expected {len(results)} outputs, got {len(targets)}")
        for number, (target, result) in enumerate(zip(targets, results, strict=False)):
            writable = isinstance(target, np.ndarray) and target.flags.writeable and not result.containers
            if not (writable and target.dtype == result.dtype and result.static_shape in (None, target.shape)):
                got = (
                    TensorType.of(target)
                    if writable
                    else f"a {'read-only ' * isinstance(target, np.ndarray)}{type(target).__name__}"
                )
                raise OpError(f"{self.name}: expected output {number} to be a writable array of {result}, got {got}")
