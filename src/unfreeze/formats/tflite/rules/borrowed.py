"""Builtin ops that mean what one of TensorFlow's does, and Flex ops, which are TensorFlow's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from flatbuffers import flexbuffers

from unfreeze.core.variable import Variable
from unfreeze.formats.tflite.source import Source, Takes, rule


def _translated(node: Source, definition: Any, inputs: Sequence[Variable]) -> Any:
    from unfreeze.formats.tensorflow import schemas
    from unfreeze.formats.tensorflow.library import Library, NodeSet
    from unfreeze.formats.tensorflow.translation import Model, Translation

    definition.name = node.name
    definition.ClearField("input")
    model = Model(node.scope.graph, Library(schemas.Graph().library), 0, lambda name: None)
    outcome = Translation(model, NodeSet({node.name: definition})).translate(node.name, [*inputs], node.scope.effects)
    node.scope.effects = outcome.effects
    return list(outcome.values)


def as_tensorflow(node: Source, op_type: str, inputs: Sequence[Variable], **attributes: Any) -> Any:
    """The results of a TensorFlow op. An axis that is fed waits until it is known, as in TensorFlow's own files."""
    from unfreeze.formats.tensorflow import schemas

    definition = schemas.Node(op=op_type)
    for name, value in attributes.items():
        attribute = definition.attr[name]
        if isinstance(value, list):
            getattr(attribute.list, "f" if value and isinstance(value[0], float) else "i").extend(value)
        elif isinstance(value, str):
            attribute.s = value.encode()
        elif hasattr(value, "itemsize"):
            spelled = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}.get(value.name, value.name.upper())
            attribute.type = schemas.DATA_TYPES.index(spelled)
        else:
            setattr(attribute, {bool: "b", int: "i", float: "f"}[type(value)], value)
    return _translated(node, definition, inputs)


@rule("Flex", takes=Takes.RAW)
def _flex(node: Source, *inputs: Variable) -> Any:
    """Its options are the op's name and its NodeDef, which is stored as a string although it is no text."""
    from unfreeze.formats.tensorflow import schemas

    try:
        content = bytes(flexbuffers.GetRoot(node.custom_options).AsVector[1].AsStringBytes)
    except Exception:  # the library names no error of its own
        raise ValueError("expected a TensorFlow node in its options, but they are damaged") from None
    definition = schemas.Node.FromString(content)
    definition.op = node.op_type.removeprefix("Flex")
    return _translated(node, definition, inputs)


def _borrow(
    op_type: str, theirs: str, options: str = "", dtype: str = "", takes: Takes = Takes.REALS, keeps_scale: bool = False
) -> None:
    """`options` lists ours, as `ours>theirs` where the names differ. The attribute `dtype` is the last output's."""

    @rule(op_type, takes=takes, keeps_scale=keeps_scale)
    def translate(node: Source, *inputs: Variable) -> Any:
        names = [name.split(">") for name in options.split()]
        attributes = {pair[-1]: node.get(pair[0]) for pair in names if node.get(pair[0]) is not None}
        return as_tensorflow(node, theirs, inputs, **attributes, **({dtype: node.dtype(-1)} if dtype else {}))


def _borrow_alike(op_types: str, options: str = "", **settings: Any) -> None:
    """For ops whose names differ only in spelling."""
    for op_type in op_types.split():
        _borrow(op_type, op_type.title().replace("_", ""), options, **settings)


_borrow_alike("ADD_N ATAN2 BITWISE_XOR RIGHT_SHIFT COMPLEX_ABS REAL IMAG FLOOR_DIV FLOOR_MOD POW SIGN RANGE WHERE")
_borrow_alike("BROADCAST_ARGS SCATTER_ND SEGMENT_SUM SELECT SELECT_V2 MATRIX_DIAG MATRIX_SET_DIAG")
_borrow_alike("UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN")
_borrow_alike("RANK FILL", takes=Takes.RAW)
_borrow_alike("ZEROS_LIKE")
_borrow_alike("TRANSPOSE EXPAND_DIMS", takes=Takes.LEVELS)
_borrow_alike("SLICE TILE REVERSE_V2 GATHER_ND BROADCAST_TO PAD", keeps_scale=True)
_borrow_alike("SPACE_TO_DEPTH DEPTH_TO_SPACE", "block_size", keeps_scale=True)
_borrow_alike("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "align_corners half_pixel_centers", keeps_scale=True)
_borrow_alike("REVERSE_SEQUENCE", "seq_dim batch_dim", keeps_scale=True)
_borrow_alike("SUM MEAN", "keep_dims")
_borrow_alike("ARG_MAX ARG_MIN", dtype="output_type")
_borrow_alike("CUMSUM", "exclusive reverse")
_borrow_alike("ONE_HOT", "axis")
_borrow_alike("BUCKETIZE", "boundaries")
_borrow_alike("SPARSE_TO_DENSE", "validate_indices")
_borrow_alike("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL", "seed seed2", dtype="dtype")
_borrow("MULTINOMIAL", "Multinomial", "seed seed2", "output_dtype")
_borrow("UNIQUE", "Unique", dtype="out_idx")
_borrow("BITCAST", "Bitcast", dtype="type", takes=Takes.RAW)
_borrow("RFFT2D", "RFFT2D")
_borrow("TOPK_V2", "TopKV2")
_borrow("PADV2", "PadV2", keeps_scale=True)
_borrow("SPACE_TO_BATCH_ND", "SpaceToBatchND", keeps_scale=True)
_borrow("BATCH_TO_SPACE_ND", "BatchToSpaceND", keeps_scale=True)
_borrow("SQUEEZE", "Squeeze", "squeeze_dims", takes=Takes.LEVELS)
_borrow("SPLIT", "Split", "num_splits>num_split", takes=Takes.LEVELS)
_borrow("SPLIT_V", "SplitV", "num_splits>num_split", takes=Takes.LEVELS)
_borrow("UNPACK", "Unpack", "num axis", takes=Takes.LEVELS)
_borrow("LOCAL_RESPONSE_NORMALIZATION", "LRN", "radius>depth_radius bias alpha beta")
_borrow("FAKE_QUANT", "FakeQuantWithMinMaxArgs", "min max num_bits narrow_range")
for _reduction in ("PROD", "MAX", "MIN", "ANY", "ALL"):
    _borrow(f"REDUCE_{_reduction}", _reduction.title(), "keep_dims", keeps_scale=_reduction in ("MAX", "MIN"))


@rule("MIRROR_PAD", keeps_scale=True)
def _mirror_pad(node: Source, x: Variable, widths: Variable) -> Any:
    return as_tensorflow(node, "MirrorPad", [x, widths], mode="SYMMETRIC" if node["mode"] else "REFLECT")


@rule("STRIDED_SLICE", takes=Takes.LEVELS)
def _strided_slice(node: Source, x: Variable, begin: Variable, end: Variable, strides: Variable) -> Any:
    names = (f"{kind}_mask" for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    end = begin + end if node["offset"] else end
    return as_tensorflow(node, "StridedSlice", [x, begin, end, strides], **{name: node[name] for name in names})
