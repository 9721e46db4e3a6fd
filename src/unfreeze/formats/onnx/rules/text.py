"""Strings and n-grams."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.onnx.import_rules import Source, rule


@rule("StringConcat")
def _concat(node: Source, x: Variable, y: Variable) -> Any:
    return ops.string_concat(x, y)


@rule("StringSplit")
def _split(node: Source, x: Variable) -> Any:
    return ops.string_split(x, node.get("delimiter") or None, node.get("maxsplit", -1))


@rule("RegexFullMatch")
def _match(node: Source, x: Variable) -> Any:
    return ops.regex_full_match(x, "(?a)" + node.require("pattern"))  # ONNX's \w, \d and \s are ASCII only


@rule("StringNormalizer")
def _normalize(node: Source, x: Variable) -> Any:
    if (locale := node.get("locale", "")).lower().startswith(("tr", "az", "lt")):
        raise NotImplementedError(f"the locale {locale!r} has its own rules of case, and only Unicode's are supported")
    cases = {"NONE": ops.identity, "LOWER": ops.string_lower, "UPPER": ops.string_upper}
    fold = ops.identity if node.get("is_case_sensitive", 0) else ops.string_lower
    if stopwords := node.get("stopwords"):
        words = ops.squeeze(x, 0) if rank(x) == 2 else x
        x = ops.compress(ops.index_of(fold(words), fold(np.array(stopwords, object))) < 0, x, -1)
        x = ops.pad(x, [(0, ops.maximum(1 - ops.size(x, -1), 0))], axes=[-1])
    return choice(node, "case_change_action", cases, "NONE")(x)


def _find_grams(ids: Variable, grams: Array, stride: int, vocabulary_size: int) -> Any:
    """The row of `grams` that starts at each place of `ids` (-1 for none), found by one longer prefix after another."""
    length = grams.shape[1]
    starts = ops.maximum(ops.size(ids, 1) - (length - 1) * stride, 0)
    found, prefixes, base = None, np.zeros(len(grams), np.int64), vocabulary_size + 1
    for place in range(length):
        following = ops.slice(ids, [place * stride], [place * stride + starts], [1])
        codes = prefixes * base + grams[:, place]
        found = ops.index_of(following if found is None else found * base + following, codes)
        prefixes = ops.index_of(codes, codes)
    return found


@rule("TfIdfVectorizer")
def _count_grams(node: Source, x: Variable) -> Any:
    strings = node.get("pool_strings")
    pool = np.array(strings, object) if strings else np.array(node.require("pool_int64s"), np.int64)
    columns, bounds = node.require("ngram_indexes"), [*node.require("ngram_counts"), len(pool)]
    shortest, longest, skips = map(node.require, ("min_gram_length", "max_gram_length", "max_skip_count"))
    vocabulary, pool_ids = np.unique(pool, return_inverse=True)
    rows = ops.expand_dims(x, 0) if rank(x) == 1 else x
    ids = ops.index_of(rows if strings else as_dtype(rows, dtypes.INT64), vocabulary)
    counts, first = ops.zeros([ops.size(rows, 0), len(columns) + 1]), 0  # the last column takes what matches nothing
    for length, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
        grams = pool_ids[start:stop].reshape(-1, length)
        if len(grams) and shortest <= length <= longest:
            for stride in range(1, 2 if length == 1 else skips + 2):
                found = _find_grams(ids, grams, stride, len(vocabulary))
                counts = ops.scatter_along_axis(counts, ops.where(found < 0, -1, found + first), 1.0, mode="add")
        first += len(grams)
    counts, weights = counts[:, :-1], np.array(node.get("weights", 1), np.float32)
    if mode := choice(node, "mode", {"TF": None, "IDF": "presence", "TFIDF": "counts"}):
        counts = (ops.minimum(counts, 1) if mode == "presence" else counts) * weights
    result = ops.scatter_add(ops.zeros([ops.size(rows, 0), max(columns) + 1]), columns, counts, 1)
    return ops.squeeze(result, 0) if rank(x) == 1 else result
