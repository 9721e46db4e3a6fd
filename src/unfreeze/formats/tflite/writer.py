"""Writes a graph back into the file that it came from, which keeps its ops, dtypes, signatures and attachments.

The graph's values go into the file's tensors. The result is then read again, and written only if it is the graph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of
from unfreeze.formats.tflite import LiteOrigin, metadata, tensors
from unfreeze.formats.tflite.alignment import Alignment, Claim, are_same
from unfreeze.formats.tflite.container import SCHEMA, LiteFile
from unfreeze.formats.tflite.flat import Record
from unfreeze.formats.tflite.reader import translate
from unfreeze.formats.tflite.translation import Key, Reading

_MOST_LISTED = 8
_ADVICE = "save it as .onnx or .ufz instead"


def write(graph: GraphData, outputs: Sequence[Variable], path: Path) -> None:
    refusal = f"cannot save {str(path)!r}"
    if not isinstance(origin := graph.origin, LiteOrigin):
        raise ModelFileError(f"{refusal}: only a graph that came from a .tflite file can be saved as one; {_ADVICE}")
    try:
        content = _edited(graph, outputs, origin)
    except _UnwritableError as error:
        raise ModelFileError(f"{refusal}: {error}") from None
    except (ValueError, NotImplementedError) as error:
        raise ModelFileError(f"{refusal}: {error}; or {_ADVICE}") from None
    with replacing(path) as file:
        file.write(content)


class _UnwritableError(Exception):
    def __init__(self, edited: Iterable[Node | Variable | None]) -> None:
        lines = list(dict.fromkeys(f"\n  {item!r}" for item in edited if item is not None))
        more = [f"\n  and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
        listed = "".join([*lines[:_MOST_LISTED], *more])
        super().__init__(
            f"the file can take new weights and a new head, but not these edits:{listed}\nUndo them, or {_ADVICE}."
        )


def _edited(graph: GraphData, outputs: Sequence[Variable], origin: LiteOrigin) -> bytes:
    file = LiteFile(origin.content)
    before = translate(file, origin.subgraph)
    found = Alignment(graph, outputs, before)
    if found.differing:
        raise _UnwritableError(found.differing)
    is_changed, classes = found.new_biases or any(claim.is_change for claim in found.claims), {}
    if not is_changed and graph.metadata == before.graph.metadata:
        return file.content.tobytes()
    if file.unknown:
        raise ValueError(f"its {min(file.unknown)} has fields of a newer schema, which would be lost; update unfreeze")
    if is_changed:
        _Editor(before).store(found)
        after = translate(file, origin.subgraph)
        left = Alignment(graph, outputs, after)
        unstored = [*(claim for claim in left.claims if _is_missing(claim, after)), *left.new_biases.values()]
        if left.differing or unstored:
            raise _UnwritableError([*left.differing, *(claim.reader or claim.stored for claim in unstored)])
        classes = _declare_shapes(before, after)
    metadata.update(file, graph.metadata, classes if origin.subgraph == 0 else {})
    _empty_unused_buffers(file)
    return file.encoded()


def _is_missing(claim: Claim, after: Reading) -> bool:
    """A bias's scale that the file only implies is worked out anew, and may round in another way."""
    if claim.is_change and any(item is not None and item.scale is claim.stored for item in after.implied):
        implied = array_of(claim.stored)
        return implied.shape != claim.array.shape or not np.allclose(implied, claim.array, 1e-5, 0)
    return claim.is_change


class _Editor:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._file = reading, reading.file
        self._users: dict[int, list[tuple[Key, Record]]] = defaultdict(list)
        for number, subgraph in enumerate(self._file.model.subgraphs):
            for index, tensor in enumerate(subgraph.tensors):
                self._users[tensor.buffer].append(((number, index), tensor))
        self._followers: dict[Key, list[Record]] = {key: self._sharing(key) for key in reading.constants}

    def _tensor(self, key: Key) -> Record:
        tensor: Record = self._file.subgraph(key[0]).tensors[key[1]]
        return tensor

    def _operator(self, key: Key) -> Record:
        operator: Record = self._file.subgraph(key[0]).operators[key[1]]
        return operator

    def _sharing(self, key: Key) -> list[Record]:
        """The same weight in other signatures. Converters also merge sizes and zeros, which are equal by chance."""
        tensor, quantity = self._tensor(key), self._reading.constants[key]
        others = [
            other
            for place, other in self._users[tensor.buffer]
            if place[0] != key[0] and place not in self._reading.constants and other.type == tensor.type
        ]
        is_weight = quantity.scaling is not None or dtypes.is_float(quantity.raw.dtype)
        if not (others and is_weight and np.unique(array_of(quantity.raw)).size > 1):
            return []
        return [other for other in others if np.array_equal(other.shape, tensor.shape)]

    def store(self, found: Alignment) -> None:
        claims: dict[Variable, list[Claim]] = defaultdict(list)
        for claim in found.claims:
            claims[claim.stored].append(claim)
        values = {}
        for stored, own in claims.items():
            kept = next((claim for claim in own if not claim.is_change), own[0])
            values[stored] = kept.array
            if stored in self._reading.stored and kept.is_change:
                self._set_array(self._reading.stored[stored], kept.array)
            for claim in own:
                if stored in self._reading.stored and not are_same(claim.array, kept.array):
                    self._separate(self._reading.stored[stored], claim)
                if claim.operator is not None and claim.is_change:
                    self._set_new_shape(self._operator(claim.operator), claim.array)
        for key, scaling in self._reading.scalings.items():
            if scaling is not None and scaling.zero is not None and not scaling.block_size:
                old = array_of(scaling.scale), array_of(scaling.zero)
                new = values.get(scaling.scale, old[0]), values.get(scaling.zero, old[1])
                if not all(map(are_same, old, new)):
                    self._set_scaling(key, *new)
        for key, claim in found.new_biases.items():
            name = f"{self._tensor((key[0], self._operator(key).outputs[0])).name}/bias"
            index = self._add_tensor(key[0], SCHEMA.new("Tensor", name=name), claim.array.astype(np.float32))
            self._operator(key).inputs = np.array([*self._operator(key).inputs[:2], index])

    def _set_array(self, key: Key, array: Array) -> None:
        tensor, quantity = self._tensor(key), self._reading.constants[key]
        is_resized = array.size != array_of(quantity.raw).size
        if is_resized and self._followers[key]:
            raise ValueError(f"another of its signatures uses {tensor.name!r} too, and needs the old number of classes")
        if quantity.pattern is not None and (is_resized or array[~quantity.pattern].any()):
            self._make_dense(key, array)
        if is_resized:
            _set_shape(tensor, array.shape)
        for item in (tensor, *self._followers[key]):
            item.sparsity = tensor.sparsity
        self._set_data([tensor, *self._followers[key]], tensors.encode(tensor, array))

    def _make_dense(self, key: Key, array: Array) -> None:
        """DENSIFY reads only a sparse tensor, so for that it stays one, with room for every element."""
        tensor, subgraph = self._tensor(key), self._file.subgraph(key[0])
        tensor.sparsity = None
        for operator in subgraph.operators:
            if self._file.op_name(operator) == "DENSIFY" and key[1] in operator.inputs:
                levels = [SCHEMA.new("DimensionMetadata", dense_size=size) for size in array.shape]
                order = np.arange(array.ndim)
                tensor.sparsity = SCHEMA.new("SparsityParameters", traversal_order=order, dim_metadata=levels)
                _set_shape(subgraph.tensors[operator.outputs[0]], array.shape)

    def _set_data(self, group: Sequence[Record], data: Array) -> None:
        """In a buffer of their own, if other tensors have the same one."""
        index, buffers = group[0].buffer, self._file.model.buffers
        others = [user for user in self._users[index] if not any(user[1] is tensor for tensor in group)]
        if not others:
            buffers[index].data = data
            return
        self._users[index] = others
        buffers.append(buffers[index].changed(data=data))
        for tensor in group:
            tensor.buffer = len(buffers) - 1

    def _add_tensor(self, subgraph: int, tensor: Record, array: Array) -> int:
        _set_shape(tensor, array.shape)
        tensor.buffer = self._file.add_buffer(tensors.encode(tensor, array))
        self._file.subgraph(subgraph).tensors.append(tensor)
        return len(self._file.subgraph(subgraph).tensors) - 1

    def _separate(self, key: Key, claim: Claim) -> None:
        """Gives one operator its own copy of a constant that it shared with others."""
        if claim.operator is None or claim.operator[0] != key[0]:
            return
        operator, tensor = self._operator(claim.operator), self._tensor(key)
        if key[1] in operator.inputs:
            copy = tensor.changed(name=f"{tensor.name}_{claim.operator[1]}", sparsity=None)
            index = self._add_tensor(key[0], copy, claim.array)
            operator.inputs = np.where(operator.inputs == key[1], index, operator.inputs)

    def _set_new_shape(self, operator: Record, shape: Array) -> None:
        options = operator.builtin_options
        if options is not None and "new_shape" in options.present and shape.dtype == np.int32 and shape.ndim == 1:
            options.new_shape = shape

    def _set_scaling(self, key: Key, scale: Array, zero: Array) -> None:
        for tensor in (self._tensor(key), *self._followers.get(key, ())):
            former = tensor.quantization or SCHEMA.new("QuantizationParameters")
            zero_point = np.broadcast_to(zero.astype(np.int64), scale.shape).ravel()
            tensor.quantization = former.changed(scale=scale.ravel(), zero_point=zero_point, min=None, max=None)


def _set_shape(tensor: Record, shape: Sequence[int]) -> None:
    if tensor.shape_signature.size == len(shape) > 0:
        tensor.shape_signature = np.where(tensor.shape_signature < 0, -1, shape)
    tensor.shape = np.array(shape, np.int32)


def _declare_shapes(before: Reading, after: Reading) -> dict[int, int]:
    """Updates the sizes of the computed tensors. Returns the new size for the place of each output that has one."""
    subgraph, changed = after.file.subgraph(after.main), {}
    for index, variable in after.results.items():
        old, new, tensor = before.results[index].shape or (), variable.shape or (), subgraph.tensors[index]
        if len(old) == len(new) == tensor.shape.size:
            shape = tensor.shape.tolist()
            for axis, size in enumerate(new):
                if isinstance(size, int) and size != old[axis]:
                    shape[axis] = changed[index] = size
            if index in changed:
                _set_shape(tensor, shape)
    return {place: changed[index] for place, index in enumerate(subgraph.outputs.tolist()) if index in changed}


def _empty_unused_buffers(file: LiteFile) -> None:
    model = file.model
    users = [*model.metadata, *(tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)]
    used = {item.buffer for item in users}.union(model.metadata_buffer.tolist())
    model.buffers = [item if index in used else SCHEMA.new("Buffer") for index, item in enumerate(model.buffers)]
