"""The public graph."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unfreeze import formats
from unfreeze.api import execution
from unfreeze.api.differentiation import as_list, check_request, cotangent_array
from unfreeze.api.feeds import Feeds, Key, checked_feeds
from unfreeze.api.weights import WeightFinder
from unfreeze.core import dtypes, sizes
from unfreeze.core.boxes import unbox
from unfreeze.core.dtypes import Array
from unfreeze.core.errors import GraphError
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Kind, Variable
from unfreeze.engine.choice import Engine
from unfreeze.engine.summary import PlanSummary

Keys: TypeAlias = Key | Iterable[Key]
DeclaredShape: TypeAlias = Sequence[int | str | None] | None


class Graph:
    """Named variables and the ops between them. Wherever a variable is asked for, its name will do."""

    def __init__(self) -> None:
        self._use(GraphData())

    def _use(self, data: GraphData) -> None:
        self._data = data
        self._programs = execution.ProgramCache(data)

    def __getitem__(self, key: Key) -> Variable:
        return self._data.find(key)

    def __contains__(self, key: Key) -> bool:
        return self._data.variables.get(key.name) is key if isinstance(key, Variable) else key in self._data.variables

    def __repr__(self) -> str:
        inputs, outputs = ([variable.name for variable in side] for side in (self.inputs, self.outputs))
        counts = f"{len(self._data.nodes)} nodes and {len(self.parameters)} parameters"
        return f"<Graph of {counts}, from {inputs} to {outputs}>"

    @property
    def variables(self) -> list[Variable]:
        return list(self._data.variables.values())

    @property
    def inputs(self) -> list[Variable]:
        """The placeholders."""
        return [item for item in self._data.of_kind("placeholder") if item is not self._data.run_counter]

    @property
    def parameters(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self._data.of_kind("parameter")}

    @property
    def outputs(self) -> list[Variable]:
        """The default of `run` and `save`: those of the file or assigned, or else the results that nothing reads."""
        declared = self._data.outputs
        return self._data.unused(self._data.of_kind("result")) if declared is None else list(declared)

    @outputs.setter
    def outputs(self, keys: Keys) -> None:
        self._data.outputs = self._find_all(keys)

    def _find_all(self, keys: Keys | None) -> list[Variable]:
        return self.outputs if keys is None else [self._data.find(key) for key in as_list(keys)]

    def placeholder(self, name: str, dtype: Any, shape: DeclaredShape = None) -> Variable:
        """An input. Each size is an int, a name or None; a shape of None leaves even the rank open."""
        return self._data.add_placeholder(name, _declared_type(name, dtype, shape))

    def parameter(self, name: str, array: Any) -> Variable:
        """A float tensor that training changes. The array is copied."""
        return self._store(name, "parameter", array)

    def constant(self, name: str, array: Any) -> Variable:
        """A tensor that is stored but not trained. The array is copied."""
        return self._store(name, "constant", array)

    def _store(self, name: str, kind: Kind, data: Any) -> Variable:
        try:
            array = np.array(dtypes.as_array(data), order="C")
        except ValueError as error:
            raise GraphError(f"{kind} {name!r}: {error}") from None
        if kind == "parameter" and not dtypes.is_float(array.dtype):
            raise GraphError(f"parameter {name!r}: expected a float array, got {array.dtype}")
        return self._data.add_stored(name, kind, array)

    def set_shape(self, key: Key, shape: DeclaredShape) -> None:
        """Declares a placeholder's shape anew and infers types downstream again. If they clash, nothing changes."""
        variable = self[key]
        if variable.kind != "placeholder":
            raise GraphError(f"expected a placeholder, got {variable!r}")
        self._data.retype(variable, _declared_type(variable.name, variable.dtype, shape))

    def unfreeze(self, *patterns: Key) -> list[Variable]:
        """Makes parameters of the weights that match (all, without a pattern), and returns them.

        A pattern is a glob over a weight's name and the paths of the nodes that use it, with `/` read as `.`.
        An exact name also reaches a float constant that does not look like a weight.
        """
        return self._set_kind(patterns, "parameter")

    def freeze(self, *patterns: Key) -> list[Variable]:
        """Makes constants of the weights that match (all, without a pattern), and returns them."""
        return self._set_kind(patterns, "constant")

    def _set_kind(self, patterns: Sequence[Key], kind: Kind) -> list[Variable]:
        finder = WeightFinder(self._data)
        flat = [pattern for entry in patterns for pattern in as_list(entry)]
        if patterns and not flat:
            raise GraphError("expected at least one pattern, got an empty list")
        matched = finder.matching(flat, list(filter(finder.is_weight, self.variables)), "weights")
        for variable in matched:
            self._data.set_kind(variable, kind)
        return matched

    def _prepare(self, feeds: Feeds | None, outputs: list[Variable]) -> tuple[execution.Prepared, list[Array]]:
        arrays = checked_feeds(self._data, feeds)
        prepared = self._programs.get(tuple(outputs), arrays, lambda: execution.prepare_values(arrays, outputs))
        return prepared, prepared.inputs(arrays)

    def run(self, feeds: Feeds | None = None, outputs: Keys | None = None, engine: Engine = "auto") -> dict[str, Array]:
        """Computes `outputs`. Only what they depend on must be fed; any variable can be, which cuts the graph there."""
        wanted = self._find_all(outputs)
        prepared, inputs = self._prepare(feeds, wanted)
        return {
            variable.name: unbox(array) for variable, array in zip(wanted, prepared.runner(inputs, engine), strict=True)
        }

    def explain(self, feeds: Feeds | None = None, outputs: Keys | None = None) -> PlanSummary:
        """Compiles what `run` would, and says how the compiled engine will run it."""
        prepared, inputs = self._prepare(feeds, self._find_all(outputs))
        return prepared.runner.compiled.summary(inputs)

    def gradients(
        self, feeds: Feeds | None, of: Keys, wrt: Keys, cotangents: Any = None, engine: Engine = "auto"
    ) -> dict[str, Array]:
        """The gradients of `of` with respect to any float variables `wrt`. The graph is left as it is.

        `cotangents` holds an array shaped like each of `of`; without it, the outputs are summed.
        """
        outputs, inputs = self._find_all(of), self._find_all(wrt)
        given = zip(outputs, check_request(outputs, inputs, cotangents), strict=True)
        seeds = [None if seed is None else cotangent_array(seed, output) for output, seed in given]
        ranks = tuple(None if seed is None else seed.ndim for seed in seeds)
        arrays = checked_feeds(self._data, feeds)
        request = (tuple(outputs), tuple(inputs), ranks)
        prepared = self._programs.get(
            request, arrays, lambda: execution.prepare_gradients(arrays, outputs, inputs, ranks)
        )
        results = prepared.runner([*prepared.inputs(arrays), *(seed for seed in seeds if seed is not None)], engine)
        return {variable.name: unbox(array) for variable, array in zip(inputs, results, strict=True)}

    def save(self, path: str | os.PathLike[str], outputs: Keys | None = None) -> None:
        """Writes what `outputs` depend on, in the extension's format. A failed save leaves an old file whole."""
        formats.save(self._data, self._find_all(outputs), path)


def load(path: str | os.PathLike[str]) -> Graph:
    """Opens a model file, whose format is told from its content. Its weights are constants until `unfreeze`."""
    graph = Graph()
    graph._use(formats.load(path))
    return graph


def _declared_type(name: str, dtype: Any, shape: DeclaredShape) -> TensorType:
    def size(entry: Any) -> sizes.Size:
        if entry is None or (isinstance(entry, str) and entry):
            return sizes.symbol(entry)
        if isinstance(entry, int | np.integer) and not isinstance(entry, bool) and entry >= 0:
            return int(entry)
        raise ValueError(f"expected each size to be an int that is not negative, a name or None, got {entry!r}")

    try:
        if isinstance(shape, str) or not (shape is None or isinstance(shape, Iterable)):
            raise ValueError(f"expected a shape such as ('batch', 64), got {shape!r}")
        return TensorType(dtypes.as_dtype(dtype), None if shape is None else tuple(map(size, shape)))
    except ValueError as error:
        raise GraphError(f"placeholder {name!r}: {error}") from None
