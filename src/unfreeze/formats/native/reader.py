"""Reads a .ufz file. Every node is made anew, so it is checked as one from a program would be."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze._util.errors import ModelFileError, OpError, UnsupportedOpError
from unfreeze.core import dtypes
from unfreeze.core.body import Body
from unfreeze.core.boxes import Box
from unfreeze.core.coercion import coerce
from unfreeze.core.eager import EagerValues
from unfreeze.core.graph import Derivation, GraphData
from unfreeze.core.op import Op
from unfreeze.core.registry import OPS, USER_OPS
from unfreeze.core.training import MASTER, TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, is_stored, map_operands, type_of
from unfreeze.formats.cutting import Cut
from unfreeze.formats.files import MISFITS, open_file
from unfreeze.formats.native import layout
from unfreeze.formats.native.archive import GRAPH, OPTIMIZER, WEIGHTS, Archive
from unfreeze.formats.native.cutting import CUT_INPUT, cut_document
from unfreeze.formats.native.origins import restore_origin
from unfreeze.formats.native.tensors import Tensors
from unfreeze.formats.native.values import Decoder, dtype_name


def read(path: Path, cut: Cut | None = None) -> GraphData:
    refusal, document = f"cannot read {str(path)!r}", None
    try:
        with open_file(path) as file:
            archive = Archive(file)
            document = archive.document(GRAPH)
            if cut is not None:
                document = cut_document(document, cut)
            _require_ops(document, refusal, archive.writer)
            return _graph(document, archive, cut)
    except (UnsupportedOpError, RecursionError):
        raise
    except ModelFileError as error:
        raise ModelFileError(f"{refusal}: {error}") from None
    except OSError as error:
        raise ModelFileError(f"{refusal}: {error.strerror}") from error
    except (*MISFITS, RuntimeError) as error:
        cause = f"{error} is missing" if type(error) is KeyError else error
        if document is not None:  # it is checked only now, so that sound files do not pay for it
            cause = layout.misfit(document, layout.GRAPH, GRAPH) or cause
        raise ModelFileError(f"{refusal}: its content is not a valid graph: {cause}") from error


def _catalogue(node: Mapping[str, Any]) -> Mapping[str, Op]:
    return USER_OPS if "user_dtypes" in node else OPS


def _require_ops(document: Any, refusal: str, writer: str) -> None:
    nodes = [node for part in (document, *document["bodies"]) for node in part["nodes"]]
    limits.require_nodes(len(nodes))
    missing = {node["op"]: _catalogue(node) for node in nodes if node["op"] not in _catalogue(node)}
    if built_in := sorted(name for name, catalogue in missing.items() if catalogue is OPS):
        raise UnsupportedOpError(
            f"{refusal}: {writer} wrote it with the ops {built_in}, which this release lacks; upgrade unfreeze",
            tuple(built_in),
        )
    if own := sorted(missing):
        raise UnsupportedOpError(
            f"{refusal}: it uses the user-defined ops {own}, and a file holds no code; "
            "define them with @unfreeze.op under the same names before loading",
            tuple(own),
        )


def _graph(document: Any, archive: Archive, cut: Cut | None) -> GraphData:
    decoder = Decoder(document["arrays"], Tensors(archive.content(WEIGHTS)))
    for entry in document["bodies"]:
        inner = _computation(entry, decoder)[0].variables
        decoder.bodies.append(Body(*([inner[name] for name in entry[side]] for side in ("inputs", "outputs"))))
        if any(not is_stored(variable) for variable in decoder.bodies[-1].program.stored):
            raise ValueError("a body reads a placeholder that is not among its inputs")
    graph, nodes = _computation(document, decoder, cut)

    def found(names: list[str]) -> list[Variable]:
        return [graph.variables[name] for name in names]

    graph.outputs = None if document["outputs"] is None else found(document["outputs"])
    graph.literals.update(found(document["literals"]))
    graph.baked, graph.cut_loose = set(found(document["baked"])), set(found(document["cut_loose"]))
    graph.states = {graph.variables[old]: graph.variables[new] for old, new in document.get("states", {}).items()}
    graph.relies_on_ranks = bool(document["relies_on_ranks"])
    for entry in document["derivations"]:
        written, sources = ({nodes[place] for place in entry[part]} for part in ("nodes", "sources"))
        graph.derivations.append(Derivation(written, sources, set(found(entry["wrt"]))))
    random = document["random"]
    if random["counter"] is not None:
        graph.run_counter = graph.variables[random["counter"]]
    graph.runs, graph.unseeded = itertools.count(int(random["runs"])), itertools.count(int(random["next_stream"]))
    if document["examples"] is not None:
        graph.eager = EagerValues(graph)
        examples = decoder.decode_each(document["examples"])
        graph.eager.examples = {graph.variables[name]: example for name, example in examples.items()}
    if cut is None:
        restore_origin(graph, document["origin"], decoder, nodes)
    metadata = document.get("metadata", graph.metadata)
    graph.metadata = {key: value for key, value in metadata.items() if isinstance(key, str) and isinstance(value, str)}
    if document["training"] is not None:
        graph.training = _training(document["training"], graph.variables, archive)
    return graph


def _computation(part: Any, decoder: Decoder, cut: Cut | None = None) -> tuple[GraphData, list[Node]]:
    """The graph, and the node for each of the file's."""
    graph, order = GraphData(), [entry["name"] for entry in part["variables"]]
    graph.reserved_names = set(order)
    for entry in part["variables"]:
        if cut is not None and entry["kind"] == CUT_INPUT:
            graph.add_placeholder(entry["name"], cut.type_of(entry["name"], None))
        elif entry["kind"] != "result":
            _add_source(graph, entry, decoder)
    nodes = [_add_node(graph, entry, decoder) for entry in part["nodes"]]
    graph.variables = {name: graph.variables[name] for name in order} | graph.variables
    graph.reserved_names = ()
    return graph, nodes


def _add_source(graph: GraphData, entry: Any, decoder: Decoder) -> None:
    name, kind = entry["name"], entry["kind"]
    content = decoder.decode(entry["type" if kind == "placeholder" else "value"])
    if kind == "placeholder" and isinstance(content, TensorType):
        graph.add_placeholder(name, content)
    elif kind == "constant" and isinstance(content, np.ndarray | Box):
        graph.add_stored(name, kind, content)  # type: ignore[arg-type]
    elif kind == "parameter" and isinstance(content, np.ndarray) and dtypes.is_float(content.dtype):
        graph.add_stored(name, kind, content)
    else:
        raise ValueError(f"{name!r} cannot be a {kind} of {type(content).__name__}")


def _add_node(graph: GraphData, entry: Any, decoder: Decoder) -> Node:
    op, names = _catalogue(entry)[entry["op"]], entry["outputs"]
    given = map_operands(graph.variables.__getitem__, decoder.decode(entry["operands"]))
    roles = [role.name for role in op.schema.roles]
    try:
        if len(given) > len(roles):
            raise OpError(f"expected at most {len(roles)} operands, got {len(given)}")
        # Binding gives its default to whatever the op has gained since the file was written.
        arguments = dict(zip(roles, given, strict=False)) | decoder.decode_each(entry["attributes"])
        operands, attributes = op.schema.bind((), arguments)
        with graph.naming_nodes(str(entry["name"])):
            if len(given) < len(roles):
                operands = coerce(op.schema, operands, graph)
            results = graph.apply(op, operands, attributes)
        found = [dtype_name(result.dtype) for result in results]
        if len(results) != len(names) or found != entry.get("user_dtypes", found):
            raise OpError(f"expected the results {entry.get('user_dtypes', names)}, got {found}")
    except OpError as error:
        advice = "define the op as it was" if "user_dtypes" in entry else "a newer release may have written it"
        raise ModelFileError(f"the {op.name} node that gives {names} does not fit ({advice}): {error}") from None
    for result, name in zip(results, names, strict=True):
        graph.rename(result, name)
    return graph.nodes[-1]


def _training(entry: Any, variables: Mapping[str, Variable], archive: Archive) -> TrainingConfig:
    layout.require(entry, layout.TRAINING, "training")
    config = TrainingConfig(**entry)
    config.losses = [variables[name] for name in entry["losses"]]
    config.groups = [([variables[name] for name in names], dict(settings)) for names, settings in entry["groups"]]
    counts = config.steps, config.epochs, config.pending
    if not all(isinstance(count, int) and count >= 0 for count in counts) or config.pending >= config.accumulate:
        raise ValueError(f"the training config has the counters {counts}")
    config.state = {variables[name]: {} for name in entry["state"]}
    if any(entry["state"].values()):
        stored = Tensors(archive.content(OPTIMIZER))
        for item, slots in config.state.items():
            dtype = dtypes.FLOAT32 if MASTER in entry["state"][item.name] else item.dtype
            for slot, key in entry["state"][item.name].items():
                slots[slot] = stored.view(key, dtype, type_of(item).static_shape or ())
    return config
