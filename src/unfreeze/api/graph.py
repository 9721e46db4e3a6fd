"""The public graph."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from unfreeze import formats
from unfreeze._util.errors import GraphError, UnknownVariableError
from unfreeze._util.hooks import hook
from unfreeze._util.text import listed
from unfreeze.api import examples, execution, listing
from unfreeze.api.differentiation import as_list, check_request, cotangent_array
from unfreeze.api.repeats import Repeats
from unfreeze.core import dtypes, editing, sizes
from unfreeze.core.boxes import unbox
from unfreeze.core.dtypes import Array
from unfreeze.core.eager import EagerValues
from unfreeze.core.feeds import Feeds, Key, checked_feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.public_node import Node
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Kind, Variable
from unfreeze.engine.choice import Engine, checked_device
from unfreeze.engine.device import Device, lent_to
from unfreeze.engine.summary import PlanSummary
from unfreeze.ops.nn.tuning import statistics_in
from unfreeze.passes import casts, copying, dynamic_batch, unfreezing
from unfreeze.passes import patterns as rewriting
from unfreeze.passes.dequantization import dequantize_graph
from unfreeze.passes.patterns import Match

Keys: TypeAlias = Key | Iterable[Key]
DeclaredShape: TypeAlias = Sequence[int | str | None] | None


class Graph:
    """Named variables and the ops between them. Wherever a variable is asked for, its name will do.

    An `eager` graph computes each node as it is added, from its placeholders' examples, so that results have a `value`.
    """

    def __init__(self, *, eager: bool = False) -> None:
        self._use(GraphData())
        if eager:
            self._data.eager = EagerValues(self._data)

    def __getstate__(self) -> GraphData:
        return self._data

    def __setstate__(self, data: GraphData) -> None:
        self._use(data)

    def _use(self, data: GraphData) -> None:
        self._data = data
        self._programs = execution.ProgramCache(data)
        self._repeats = Repeats(data)

    def __getitem__(self, key: Key) -> Variable:
        return self._data.find(key)

    def __contains__(self, key: Key) -> bool:
        if isinstance(key, Variable):
            return self._data.variables.get(key.name) is key
        return isinstance(key, str) and self._data.named(key) is not None

    def __repr__(self) -> str:
        inputs, outputs = ([variable.name for variable in side] for side in (self.inputs, self.outputs))
        counts = f"{len(self._data.nodes)} nodes and {len(self.parameters)} parameters"
        return f"<Graph of {counts}, from {inputs} to {outputs}>"

    def _repr_html_(self) -> str:
        return str(hook("graph_html")(self._data))

    @property
    def variables(self) -> list[Variable]:
        return list(self._data.variables.values())

    @property
    def nodes(self) -> list[Node]:
        """In an order in which they can run."""
        return list(map(Node, self._data.nodes))

    @property
    def inputs(self) -> list[Variable]:
        """The placeholders."""
        return [item for item in self._data.of_kind("placeholder") if item is not self._data.run_counter]

    @property
    def parameters(self) -> dict[str, Variable]:
        statistics = set(statistics_in(self._data.nodes))
        return {item.name: item for item in self._data.of_kind("parameter") if item not in statistics}

    @property
    def outputs(self) -> list[Variable]:
        """The default of `run` and `save`: those of the file or assigned, or else the results that nothing reads."""
        return self._data.default_outputs()

    @outputs.setter
    def outputs(self, keys: Keys) -> None:
        self._data.outputs = find_all(self, keys)

    @property
    def states(self) -> dict[str, str]:
        """What the model keeps between calls: the name of each variable that can be fed, and of its next value."""
        return {old.name: new.name for old, new in self._data.states.items()}

    @property
    def metadata(self) -> dict[str, str]:
        """Strings under names, which every saved file holds. In ONNX they are the model's `metadata_props`."""
        return self._data.metadata

    @metadata.setter
    def metadata(self, entries: Mapping[str, str]) -> None:
        self._data.metadata = dict(entries)

    def placeholder(self, name: str, dtype: Any, shape: DeclaredShape = None, *, example: Any = None) -> Variable:
        """An input. Each size is an int, a name or None; a shape of None leaves even the rank open.

        An eager graph computes from the `example`, or else from ones, with a `StandInWarning`.
        """
        with self._data.undoing_on_error():
            variable = self._data.add_placeholder(self._data.scoped(name), _declared_type(name, dtype, shape))
            examples.attach(variable, example)
        return variable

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
        return self._data.add_stored(self._data.scoped(name), kind, array)

    def set_shape(self, key: Key, shape: DeclaredShape) -> None:
        """Declares a placeholder's shape anew and infers types downstream again. If they clash, nothing changes."""
        variable = self[key]
        if variable.kind != "placeholder":
            raise GraphError(f"expected a placeholder, got {variable!r}")
        declared = _declared_type(variable.name, variable.dtype, shape)
        examples.require_fit(variable, declared)
        self._data.retype({variable: declared})

    def make_batch_dynamic(
        self, inputs: Keys | Mapping[Any, int] | None = None, *, name: str = "batch", examples: Feeds | None = None
    ) -> None:
        """Lets a model that was exported at batch 1 take any number of rows, or raises and changes nothing.

        `inputs` are by default those whose first size is 1; a mapping gives each one's batch axis. The result is
        checked row by row against the original, on a batch of `examples` or else on made-up data.
        """
        if inputs is None:
            inputs = [item for item in self.inputs if (item.shape or ())[:1] == (1,)]
        axes = inputs if isinstance(inputs, Mapping) else dict.fromkeys(as_list(inputs), 0)
        dynamic_batch.make_dynamic(self._data, {self[key]: axis for key, axis in axes.items()}, name, examples)

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Puts `name/` in front of the names that are given meanwhile. Scopes nest."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"expected a scope's name to be a non-empty string, got {name!r}")
        outer, self._data.scope = self._data.scope, f"{self._data.scope}{name}/"
        try:
            yield
        finally:
            self._data.scope = outer

    def replace(self, old: Key, new: Key) -> None:
        """Makes the readers of `old`, and the list of outputs, use `new`. Nodes that `new` is computed from stay."""
        editing.replace(self._data, self[old], self[new])

    def prune(self, outputs: Keys | None = None) -> list[str]:
        """Removes all that `outputs` (by default the graph's) do not depend on. Returns the names of what went."""
        return editing.prune(self._data, find_all(self, outputs))

    def match(self, pattern: Callable[..., Variable]) -> list[Match]:
        """The places that compute what the function `pattern` does, with any variables for its arguments."""
        return rewriting.find(self._data, pattern)

    def rewrite(
        self,
        pattern: Callable[..., Variable],
        replacement: Callable[..., Variable],
        where: Callable[[Match], bool] | None = None,
    ) -> int:
        """Computes each match of `pattern` that `where` accepts by `replacement` instead. Returns how many there were.

        `replacement` gets the pattern's arguments. Each result keeps its name, and stays the same variable.
        """
        return rewriting.rewrite(self._data, pattern, replacement, where)

    def copy(self) -> Graph:
        """An independent graph with the same names and weights."""
        return copy.deepcopy(self)

    __copy__ = copy

    def extract(self, outputs: Keys, inputs: Keys = ()) -> Graph:
        """A new graph of what `outputs` depend on. It is cut at `inputs`, which become placeholders."""
        return graph_around(copying.extract(self._data, find_all(self, outputs), find_all(self, inputs)))

    def join(self, other: Graph, inputs: Mapping[Any, Key] | None = None, *, scope: str = "") -> list[Variable]:
        """Adds a copy of `other`, with its names in `scope`, and returns the copies of its outputs.

        `inputs` maps placeholders of `other` to the variables here that take their place.
        """
        if not isinstance(other, Graph):
            raise GraphError(f"expected a graph to join, got {type(other).__name__}")
        connections = {other[key]: self[value] for key, value in (inputs or {}).items()}
        return copying.join(self._data, other._data, connections, scope)

    def astype(self, dtype: Any) -> Graph:
        """A new graph in which every float has this dtype. A mapping from old to new dtypes converts just those."""
        return graph_around(casts.convert(self._data, dtype))

    def dequantize(self, *, keep_limits: bool = True) -> list[Variable]:
        """Gives a quantised model float weights, which it returns, and stops it from rounding its activations.

        A clip holds each activation to its quantiser's range. Without `keep_limits`, only the ReLU, ReLU6 or the like
        that a range stands for is left.
        """
        return dequantize_graph(self._data, keep_limits)

    def summary(self) -> str:
        """A table of the variables: their types, and how each is computed."""
        return listing.summary(self._data)

    def unfreeze(self, *patterns: Key, quantized: bool = False) -> list[Variable]:
        """Makes parameters of the weights that match (all, without a pattern), and returns them.

        A pattern is a glob over a weight's name and the paths of the nodes that use it, with `/` read as `.`.
        An exact name also reaches a float constant that does not look like a weight.

        With `quantized`, weights that are stored as integers count too. Each gets a float master, which is the
        parameter. Steps and runs round it as the file does, and saving writes new integers into the same nodes.
        """
        return self._set_kind(unfreezing.to_unfreeze(self._data, _flat(patterns), quantized), "parameter")

    def freeze(self, *patterns: Key) -> list[Variable]:
        """Makes constants of the weights that match (all, without a pattern), and returns them."""
        return self._set_kind(unfreezing.to_freeze(self._data, _flat(patterns)), "constant")

    def _set_kind(self, variables: list[Variable], kind: Kind) -> list[Variable]:
        for variable in variables:
            self._data.set_kind(variable, kind)
        return variables

    def _prepare(self, feeds: Feeds | None, outputs: list[Variable]) -> tuple[execution.Prepared, list[Array]]:
        arrays = checked_feeds(self._data, feeds)
        prepared = self._programs.get(tuple(outputs), arrays, lambda: execution.prepare_values(arrays, outputs))
        return prepared, prepared.inputs(arrays)

    def run(
        self,
        feeds: Feeds | None = None,
        outputs: Keys | None = None,
        engine: Engine = "auto",
        *,
        device: str | Device = "cpu",
    ) -> dict[str, Array]:
        """Computes `outputs`. Only what they depend on must be fed; any variable can be, which cuts the graph there."""
        keys = self._data.default_outputs() if outputs is None else as_list(outputs)
        request = self._repeats.request(feeds, keys, engine) if device == "cpu" else None
        if (results := self._repeats.run(request, feeds)) is not None:
            return _Results(zip([key if isinstance(key, str) else key.name for key in keys], results, strict=False))
        device = checked_device(device, engine)
        prepared, inputs = self._prepare(lent_to(device, feeds), find_all(self, keys))
        results = prepared.runner(inputs, engine, device)
        self._repeats.remember(request, feeds, prepared, inputs)
        return _as_spelled(keys, results)

    def explain(
        self, feeds: Feeds | None = None, outputs: Keys | None = None, *, device: str | Device = "cpu"
    ) -> PlanSummary:
        """Compiles what `run` would, and says how the compiled engine will run it."""
        device = checked_device(device)
        prepared, inputs = self._prepare(lent_to(device, feeds), find_all(self, outputs))
        return prepared.runner.compiled_for(device).summary(inputs)

    def gradients(
        self,
        feeds: Feeds | None,
        of: Keys,
        wrt: Keys,
        cotangents: Any = None,
        engine: Engine = "auto",
        *,
        device: str | Device = "cpu",
    ) -> dict[str, Array]:
        """The gradients of `of` with respect to any float variables `wrt`. The graph is left as it is.

        `cotangents` holds an array shaped like each of `of`; without it, the outputs are summed.
        """
        device, keys = checked_device(device, engine), as_list(wrt)
        outputs, inputs = find_all(self, of), find_all(self, keys)
        given = zip(outputs, check_request(outputs, inputs, cotangents), strict=True)
        seeds = [None if seed is None else cotangent_array(lent_to(device, seed), output) for output, seed in given]
        ranks = tuple(None if seed is None else seed.ndim for seed in seeds)
        arrays = checked_feeds(self._data, lent_to(device, feeds))
        request = (tuple(outputs), tuple(inputs), ranks)
        prepared = self._programs.get(
            request, arrays, lambda: execution.prepare_gradients(arrays, outputs, inputs, ranks)
        )
        operands = [*prepared.inputs(arrays), *(seed for seed in seeds if seed is not None)]
        return _as_spelled(keys, prepared.runner(operands, engine, device))

    def save(
        self,
        path: str | os.PathLike[str],
        outputs: Keys | None = None,
        *,
        opset: int | None = None,
        external_data: bool | None = None,
    ) -> None:
        """Writes what `outputs` depend on, in the extension's format. A failed save leaves an old file whole.

        For ONNX, `opset` is by default that of the file that was loaded, or else the first from 21 that will do.
        `external_data` puts the weights in a second file, which by default happens above 2 GB.
        """
        wanted = None if outputs is None else find_all(self, outputs)
        formats.save(self._data, wanted, path, opset=opset, external_data=external_data)


def data_of(graph: Graph) -> GraphData:
    """What the library's other layers work on."""
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a graph, got {type(graph).__name__}")
    return graph._data


def forget_programs(graph: Graph) -> None:
    """Frees the memory of what `run` and `gradients` have compiled."""
    graph._use(graph._data)


def graph_around(data: GraphData) -> Graph:
    graph = Graph()
    graph._use(data)
    return graph


def find_all(graph: Graph, keys: Keys | None) -> list[Variable]:
    """The graph's outputs if `keys` is None."""
    return graph.outputs if keys is None else [graph[key] for key in as_list(keys)]


CutInputs: TypeAlias = str | Iterable[str] | Mapping[str, tuple[Any, DeclaredShape] | None]


def load(
    path: str | os.PathLike[str],
    *,
    signature: str | None = None,
    inputs: CutInputs = (),
    outputs: str | Iterable[str] = (),
) -> Graph:
    """Opens a model file, whose format is told from its content. Its weights are constants until `unfreeze`.

    Of a TensorFlow SavedModel it opens one `signature`: by default the only one, or else "serving_default".
    Of a TensorFlow Lite file it opens the first, unless `signature` names another.

    With `inputs` or `outputs`, only the part between those tensors is read, and other ops need not be supported.
    `inputs` may map each name to its `(dtype, shape)`, or to None to leave that to the file.
    """
    stated = inputs if isinstance(inputs, Mapping) else dict.fromkeys([inputs] if isinstance(inputs, str) else inputs)
    types = {name: None if type is None else _declared_type(name, *type) for name, type in stated.items()}
    ends = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs))
    return graph_around(formats.load(path, formats.Cut(types, ends) if types or ends else None, signature=signature))


def _flat(patterns: Sequence[Key]) -> list[Key]:
    flat = [pattern for entry in patterns for pattern in as_list(entry)]
    if patterns and not flat:
        raise GraphError("expected at least one pattern, got an empty list")
    return flat


class _Results(dict[str, Array]):
    """Arrays by name. A variable will do for its name here too."""

    def __missing__(self, key: Key) -> Array:
        if isinstance(key, Variable) and key.name in self:
            return self[key.name]
        raise UnknownVariableError(f"{key!r} is not among the results, which are {listed(self)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _as_spelled(keys: Sequence[Key], arrays: Sequence[Array]) -> dict[str, Array]:
    pairs = zip(keys, arrays, strict=True)
    return _Results({key if isinstance(key, str) else key.name: unbox(array) for key, array in pairs})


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
