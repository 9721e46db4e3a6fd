"""Finds the tensors that an explanation is about: scores, embeddings, feature maps and their channels."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Iterator

from unfreeze import ops
from unfreeze._util.errors import GradientError
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, graph_of, is_stored, producer, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.ops.quantized.quantization import dequantize, quantize, straight_through
from unfreeze.passes.matching import Kind, is_a, made_by
from unfreeze.passes.reals import levels_of, real
from unfreeze.passes.scores import activation_of, permutation

_MIXES_AXES = (ops.reshape, Trait.CONTRACTS)
_ROUNDINGS = (quantize, dequantize, straight_through)
_AUXILIARY = re.compile("mask|past|cache", re.IGNORECASE)
_MOST_SPECIAL_TOKENS = 8
"""Class, distillation and register tokens, which a vision transformer puts before its patches."""


def default_scores(outputs: list[Variable]) -> Variable:
    """The only float output, or the only one that looks like rows of scores. Quantised ones count if none is."""
    if not any(dtypes.is_float(item.dtype) for item in outputs):
        outputs = [real(item) if levels_of(item) else item for item in outputs]
    floats = [item for item in outputs if dtypes.is_float(item.dtype) and type_of(item).is_plain]
    flat = [item for item in floats if sum(size != 1 for size in (item.shape or ())[1:]) <= 1]
    named = [item for item in floats if "logit" in item.name.lower() or before_squashing(item) is not item]
    for candidates in (floats, flat, named):
        if len({before_squashing(item) for item in candidates}) == 1:
            return candidates[0]
    raise GradientError(f"expected one output of float scores to explain, got {outputs}; name one with `of`")


def before_squashing(scores: Variable) -> Variable:
    """The logits, if `scores` are their softmax or sigmoid, whose gradient vanishes where a model is sure."""
    variable = scores
    while (found := activation_of(variable)) is None:
        if (node := made_by(variable, (Trait.KEEPS_VALUES | Trait.RESHAPES, *_ROUNDINGS))) is None:
            return scores
        variable = node.inputs[0]
    return found.logits


def _data_readers(variable: Variable) -> list[Node]:
    """The nodes that read its elements, and not just its shape."""
    return [
        node
        for node in graph_of(variable).readers(variable)
        if any(item is variable and role.use == "data" for role, item in node.op.schema.paired(node.operands))
    ]


def _follow(variable: Variable, *kinds: Kind) -> Variable:
    """The end of the chain of ops of these `kinds` that starts at `variable`, for as long as it does not fork."""
    while len(readers := _data_readers(variable)) == 1 and is_a(readers[0], kinds):
        variable = readers[0].outputs[0]
    return variable


def _lookups(ids: Variable) -> Iterator[tuple[int, Variable]]:
    """The number of rows of each table that `ids` index, and the vectors that come out."""
    pending, seen = [ids], {ids}
    while pending:
        variable = pending.pop()
        for node in _data_readers(variable):
            result = node.outputs[0]
            if node.op.name == "one_hot" and dtypes.is_float(result.dtype):
                depth = (result.shape or (0,))[-1]
                yield depth if isinstance(depth, int) else 0, result
            elif node.op.has(Trait.LOOKS_UP) and node.inputs[0] is not variable and _is_table(node.inputs[0]):
                if not dtypes.is_float(result.dtype):
                    result = _follow(result, ops.cast, ops.subtract, ops.multiply)  # a quantised table
                if dtypes.is_float(result.dtype):
                    yield (type_of(node.inputs[0]).static_shape or (0,))[0], _regrouped(result, ids)
            else:
                onward = {item for item in node.outputs if item.dtype.kind in "iu" or node.op.name == "identity"} - seen
                pending += onward
                seen |= onward


def _is_table(variable: Variable) -> bool:
    sources = [variable, *(item for node in nodes_between((), [variable]) for item in node.inputs)]
    return len(variable.shape or ()) >= 2 and all(item.kind != "placeholder" for item in sources)


def _regrouped(vectors: Variable, ids: Variable) -> Variable:
    """Some models look up a flat list of ids, and then bring the vectors back into rows."""
    later = _follow(vectors, ops.identity, ops.reshape)
    is_flat = len(vectors.shape or ()) <= len(ids.shape or ())
    return later if is_flat and (later.shape or ())[:-1] == ids.shape else vectors


def embeddings(inputs: list[Variable]) -> Variable | None:
    """What any of `inputs` look up in the largest table: words, rather than positions or segments."""
    found = [lookup for ids in inputs for lookup in _lookups(ids)]
    return max(found, key=lambda lookup: lookup[0])[1] if found else None


def default_source(graph: GraphData) -> Variable:
    """The one input that is data, or its embeddings."""
    inputs = [item for item in graph.of_kind("placeholder") if type_of(item).is_plain]
    words = embeddings(inputs)
    floats = [item for item in inputs if dtypes.is_float(item.dtype) and embeddings([item]) is None]
    # Pixels may come as bytes.
    integers = [item for item in inputs if item.dtype.kind in "iu"]
    converted = [_as_float(item) for item in integers if len(item.shape or ()) > 2 or levels_of(item)]
    found = [*floats, *(item for item in (words, *converted) if item is not None)]
    data = [item for item in found if not _AUXILIARY.search(item.name)]
    if len(data or found) != 1:
        names = [item.name for item in found or inputs]
        raise GradientError(f"expected one input to attribute to, got {names}; name a tensor with `wrt`")
    return (data or found)[0]


def _as_float(variable: Variable) -> Variable | None:
    moved = _follow(variable, ops.identity, Trait.PERMUTES, *[Trait.RESHAPES] * bool(levels_of(variable)))
    casts = [node.outputs[0] for node in _data_readers(moved) if node.op in (ops.cast, dequantize)]
    return casts[0] if len(casts) == 1 and dtypes.is_float(casts[0].dtype) else None


def differentiable_stand_in(variable: Variable) -> Variable:
    """`variable`, or for ids and bytes the floats that they become."""
    if variable.kind == "placeholder" or not dtypes.is_float(variable.dtype):
        variable = next((item for item in [embeddings([variable])] if item is not None), variable)
    if dtypes.is_float(variable.dtype):
        return variable
    if (converted := _as_float(variable)) is None:
        raise GradientError(f"expected a float tensor, or ids that index a table of embeddings, got {variable!r}")
    return converted


def channel_axis(variable: Variable) -> int | None:
    """The axis of features, as opposed to places. The nearest convolution tells; failing that, the shape does."""
    rank = len(shape := variable.shape or ())
    if rank < 3:
        return None
    pending, seen = deque([(variable, list(range(rank)))]), {variable}
    while pending:
        current, axes = pending.popleft()
        for node in filter(None, [producer(current), *_data_readers(current)]):
            if node.op.has(Trait.CONVOLVES | Trait.POOLS):
                return axes[1]
            if node.op.has(Trait.LOOKS_UP) and node is producer(current):
                return axes[-1]
            order = permutation(node) if node.op.has(Trait.PERMUTES) else list(range(rank))
            if node is producer(current):
                neighbours, moved = node.inputs, [axes[order.index(axis)] for axis in range(rank)]
            else:
                neighbours, moved = list(node.outputs), [axes[axis] for axis in order]
            for item in () if is_a(node, _MIXES_AXES) else neighbours:
                if item not in seen and not is_stored(item) and len(item.shape or ()) == rank:
                    seen.add(item)
                    pending.append((item, moved))
    if rank == 3:  # an input such as a grey image or a spectrogram has no channels
        return None if variable.kind == "placeholder" else 2
    first, last = (size if isinstance(size, int) else math.inf for size in (shape[1], shape[-1]))
    return 1 if first < last else rank - 1


def _last_convolution(graph: GraphData) -> Node | None:
    """Those on a single pixel do not count: they are a classifier, or squeeze and excitation."""
    spatial = (
        node
        for node in reversed(graph.nodes)
        if node.op.has(Trait.CONVOLVES) and any(size != 1 for size in (node.outputs[0].shape or ())[2:])
    )
    return next(spatial, None)


def default_layer(graph: GraphData) -> Variable:
    """The last feature map before pooling; in a transformer, what the last attention reads."""
    convolution = _last_convolution(graph)
    later = graph.nodes[graph.nodes.index(convolution) + 1 :] if convolution else graph.nodes
    for node in reversed(later):
        if (
            is_a(node, (ops.softmax, Trait.ATTENDS))
            and len(node.outputs[0].shape or ()) > 2
            and (tokens := _attended(node))
        ):
            return tokens[-1]
    if convolution is None:
        raise GradientError("Grad-CAM found no convolution or attention in the model; name a layer with `wrt`")
    layer = convolution.outputs[0]
    places, maps = (layer.shape or ())[2:], {layer}
    for node in later:
        result = node.outputs[0]
        if maps.isdisjoint(node.inputs) or is_a(node, (Trait.POOLS, ops.softmax, ops.log_softmax)):
            continue
        shape = result.shape or ()
        if dtypes.is_float(result.dtype) and places in (shape[2:], shape[1:-1]) and node.op.name != "reshape":
            maps.add(layer := result)
    return layer


def _attended(attention: Node) -> list[Variable]:
    """The normalised tokens, or those that queries, keys and values all come from."""
    return [
        item
        for node in nodes_between((), attention.inputs)
        for item in node.outputs
        if dtypes.is_float(item.dtype)
        and len(item.shape or ()) == 3
        and (node.op.name in ("layer_norm", "rms_norm") or len(_data_readers(item)) >= 3)
    ]


def patch_grid(graph: GraphData, tokens: Variable) -> tuple[int, ...] | None:
    """The rows and columns of an image's patches, if they are the last of `tokens`."""
    convolution, shape = _last_convolution(graph), type_of(tokens).static_shape or ()
    grid = (type_of(convolution.outputs[0]).static_shape or ())[2:] if convolution else ()
    fits = len(shape) == 3 and len(grid) == 2 and 0 <= shape[1] - math.prod(grid) <= _MOST_SPECIAL_TOKENS
    return grid if fits else None
