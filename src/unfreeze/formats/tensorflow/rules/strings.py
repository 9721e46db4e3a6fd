"""Strings."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.constants import constant_list, constant_scalar
from unfreeze.formats.importing.conversions import choice
from unfreeze.formats.tensorflow.idioms import sparse
from unfreeze.formats.tensorflow.source import Source, rule


@rule("StringJoin")
def _join(node: Source, *parts: Variable) -> Any:
    separator = node.get("separator", "")
    return functools.reduce(lambda x, y: ops.string_concat(ops.string_concat(x, separator), y), parts)


@rule("ReduceJoin")
def _reduce_join(node: Source, x: Variable, listed: Variable) -> Any:
    node.ignore("separator")
    for axis in (axes := normalize_axes(constant_list(listed), rank(x))):
        count = assumptions.fixed(sizes_of(x)[axis])
        x = _join(node, *ops.split(x, count, axis)) if count else ops.pad(x, (0, 1), axes=[axis])
    return x if node.get("keep_dims", False) or not axes else ops.squeeze(x, axes)


@rule("StringLength")
def _length(node: Source, x: Variable) -> Any:
    unit: Any = choice(node, "unit", {"BYTE": "bytes", "UTF8_CHAR": "characters"}, "BYTE")
    return ops.cast(ops.string_length(x, unit), "int32")


@rule("StringLower", "StringUpper")
def _change_case(node: Source, x: Variable) -> Any:
    change = ops.string_lower if node.op_type == "StringLower" else ops.string_upper
    if choice(node, "encoding", {"": True, "utf-8": False}, ""):
        x = ops.check(x, ops.regex_full_match(x, r"[\x00-\x7f]*"), 'expected ASCII text, or the encoding "utf-8"')
    return change(x)


@rule("StringToNumber")
def _to_number(node: Source, x: Variable) -> Any:
    return ops.string_to_number(x, node.dtype("out_type", "float32"))


@rule("AsString")
def _as_string(node: Source, x: Variable) -> Any:
    width, precision, fill = node.get("width", -1), node.get("precision", -1), node.get("fill", "")
    is_scientific, is_shortest = node.get("scientific", False), node.get("shortest", False)
    if x.dtype.kind == "b" or x.dtype == dtypes.STRING:
        if width > 0:
            raise NotImplementedError("AsString with a width is supported only for numbers")
        return ops.where(x, np.array("true", object), np.array("false", object)) if x.dtype.kind == "b" else x
    style = "d" if not dtypes.is_float(x.dtype) else "e" if is_scientific else "g" if is_shortest else "f"
    spec = f"{'<' if fill == '-' else fill}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}"
    return ops.number_to_string(x, spec + style)


@rule("RegexFullMatch", "StaticRegexFullMatch")
def _full_match(node: Source, x: Variable, pattern: Variable | None = None) -> Any:
    return ops.regex_full_match(x, node.require("pattern") if pattern is None else constant_scalar(pattern))


@rule("StringSplitV2")
def _split(node: Source, x: Variable, separator: Variable) -> Any:
    pieces, counts = ops.string_split(x, constant_scalar(separator) or None, node.get("maxsplit", -1))
    return sparse(pieces, ops.sequence_mask(counts, ops.size(pieces, 1)))


@rule("StringSplit")
def _split_at_character(node: Source, x: Variable, delimiter: Variable) -> Any:
    if len(character := constant_scalar(delimiter)) != 1:
        raise NotImplementedError("StringSplit is supported only with one character as its delimiter")
    pieces, counts = ops.string_split(x, character)
    is_text = ops.string_length(pieces if node.get("skip_empty", True) else x[:, None]) > 0
    kept = ops.sequence_mask(counts, ops.size(pieces, 1)) & is_text
    order = ops.argsort(ops.cast(~kept, "int8"))
    return sparse(ops.take_along_axis(pieces, order), ops.take_along_axis(kept, order))
