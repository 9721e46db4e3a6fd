"""Stateless uniform and normal draws. They are functions of their seed, so they give TensorFlow's own numbers.

The generator is Philox 4x32 with 10 rounds (Salmon et al., 2011). Each 32-bit word is kept in a uint64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.tensorflow.idioms import FRACTION_BITS
from unfreeze.formats.tensorflow.source import Source, rule

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SEEDING_KEY = 0x02461E29_3EC8F720
_PHILOX, _THREEFRY = 1, 2


def _philox(key: Any, low: Any, high: Any) -> list[Any]:
    """Four words from a 64-bit key and the two halves of a counter."""
    words, keys = [low & _WORD, low >> 32, high & _WORD, high >> 32], [key & _WORD, key >> 32]
    for _ in range(10):
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = [(second >> 32) ^ words[1] ^ keys[0], second & _WORD, (first >> 32) ^ words[3] ^ keys[1], first & _WORD]
        keys = [(half + step) & _WORD for half, step in zip(keys, _KEY_STEPS, strict=True)]
    return words


@rule("StatelessRandomGetKeyCounter")
def _key_and_counter(node: Source, seed: Variable) -> Any:
    wide = ops.bitcast(int64(seed), "uint64")
    words = _philox(_SEEDING_KEY, wide[:1], wide[1:])
    return words[0] | (words[1] << 32), ops.pad(words[2] | (words[3] << 32), (1, 0))


@rule("StatelessRandomGetAlg")
def _algorithm(node: Source) -> Any:
    return np.array(_PHILOX, np.int32)


@rule("StatelessRandomGetKeyCounterAlg")
def _key_counter_and_algorithm(node: Source, seed: Variable) -> Any:
    return *_key_and_counter(node, seed), _algorithm(node)


def _words(node: Source, state: Sequence[Variable], count: Any) -> Any:
    """At least `count` words in groups of four, from a seed or from a key, a counter and an algorithm."""
    key, counter = _key_and_counter(node, *state) if len(state) == 1 else state[:2]
    if state[2:]:
        key = ops.check(key, ops.not_equal(state[2], _THREEFRY), "expected the Philox generator")
    low = counter[0] + ops.cast(ops.iota((count + 3) // 4), "uint64")
    high = counter[1] + ops.cast(low < counter[0], "uint64")
    return ops.reshape(ops.stack(_philox(key[0], low, high), 1), -1)


def _fractions(node: Source, state: Sequence[Variable], count: Any, dtype: DType) -> Any:
    words = _words(node, state, count * 2 if dtype.itemsize == 8 else count)
    bits = (words[::2] << 32) | words[1::2] if dtype.itemsize == 8 else words
    levels = 1 << FRACTION_BITS[dtype.name]
    return ops.cast(bits & (levels - 1), dtype) * (1 / levels)


def _shaped(values: Variable, shape: Variable) -> Any:
    return ops.reshape(values[: _count(shape)], shape)


def _count(shape: Variable) -> Any:
    return ops.size(ops.zeros(shape, "bool"))


@rule("StatelessRandomUniform", "StatelessRandomUniformV2")
def _uniform(node: Source, shape: Variable, *state: Variable) -> Any:
    return _shaped(_fractions(node, state, _count(shape), node.dtype("dtype", "float32")), shape)


@rule("StatelessRandomNormal", "StatelessRandomNormalV2")
def _normal(node: Source, shape: Variable, *state: Variable) -> Any:
    """By the Box-Muller transform."""
    dtype = node.dtype("dtype", "float32")
    fractions = _fractions(node, state, _count(shape), dtype if dtype.itemsize == 8 else np.dtype("float32"))
    radius, angle = ops.sqrt(-2 * ops.log(ops.maximum(fractions[::2], 1e-7))), 2 * math.pi * fractions[1::2]
    pairs = ops.stack([radius * ops.sin(angle), radius * ops.cos(angle)], 1)
    return as_dtype(_shaped(ops.reshape(pairs, -1), shape), dtype)


@rule("StatelessRandomUniformFullInt", "StatelessRandomUniformFullIntV2")
def _bits(node: Source, shape: Variable, *state: Variable) -> Any:
    dtype = node.dtype("dtype", "uint64")
    words = _words(node, state, _count(shape) * (dtype.itemsize // 4))
    bits = words[::2] | (words[1::2] << 32) if dtype.itemsize == 8 else ops.cast(words, "uint32")
    return ops.bitcast(_shaped(bits, shape), dtype)


@rule("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def _integers(node: Source, shape: Variable, *inputs: Variable) -> Any:
    *state, low, high = inputs
    unsigned = f"uint{8 * low.dtype.itemsize}"
    span = ops.bitcast(ops.check(high - low, high > low, "expected minval to be below maxval"), unsigned)
    return low + ops.bitcast(ops.bitcast(_bits(node, shape, *state), unsigned) % span, low.dtype)
