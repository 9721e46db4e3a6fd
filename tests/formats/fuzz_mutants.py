"""Damages a seed's bytes or its structure, and judges what the library makes of the result."""

import contextlib
import copy
import dataclasses
import math
import os
import struct
import warnings
from unittest import mock

import numpy as np
from google.protobuf.message import Message

import unfreeze as uf
from unfreeze._util import limits

NUMBERS = (0, 1, 2, 3, 5, 7, -1, -2, -7, 64, 65, 255, 10**5, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e30, 1e-30, math.inf, math.nan)
TEXTS = ("", "nowhere", "../outside", "/", "a:1", "a:b:c:d", "^", "\0", "99999999999999999999", "-1")
STRAYS = (None, True, -1, 0.5, "x", [], {}, [[]], {"array": 0}, {"body": 0}, {"size": [[1, "n", "n"]]})


def small_machine():
    """A mutant may be a sound model that loops for ever, or that draws a billion numbers. Here that is an error."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.dict(os.environ, {limits.ITERATIONS: "200"}))
    stack.enter_context(mock.patch.object(limits, "_machine_bytes", return_value=2**24))
    return stack


def damaged_bytes(content, random):
    content = bytearray(content)
    at, other = random.randrange(len(content) + 1), random.randrange(len(content) + 1)
    length = random.choice([1, 2, 4, 16, 200])
    match random.randrange(7):
        case 0:
            del content[at:]
        case 1:
            del content[at : at + length]
        case 2:
            content[at:at] = content[other : other + length]
        case 3:
            content[at : at + length] = content[other : other + length]
        case 4:
            content[at : at + 4] = struct.pack(random.choice("<>") + "q", random.choice(NUMBERS))[:4]
        case _:
            for _ in range(random.choice([1, 1, 3]) if content else 0):
                content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    return bytes(content)


def _is_list(item):
    return isinstance(item, list) or (hasattr(item, "extend") and hasattr(item, "sort"))


def _slots(tree):
    """Each place in a tree of messages, dataclasses or JSON, as its holder, its key and its value."""
    if isinstance(tree, Message):
        pairs = [(item.name, value) for item, value in tree.ListFields()]
    elif dataclasses.is_dataclass(tree):
        for name, value in vars(tree).items():
            vars(tree)[name] = list(value) if isinstance(value, tuple) else value
        pairs = [(name, value) for name, value in vars(tree).items() if value or isinstance(value, int)]
    else:
        pairs = sorted(tree.items()) if hasattr(tree, "items") else enumerate(tree) if _is_list(tree) else ()
    for key, value in pairs:
        yield tree, key, value
        yield from _slots(value)


def _put(holder, key, value):
    if dataclasses.is_dataclass(holder):
        vars(holder)[key] = value
    elif isinstance(holder, Message):
        setattr(holder, key, value)
    else:
        holder[key] = value


def _remove(holder, key):
    if isinstance(holder, Message):
        holder.ClearField(key)
    elif dataclasses.is_dataclass(holder):
        vars(holder)[key] = getattr(type(holder), key)
    else:
        del holder[key]


def _other_bytes(value, random):
    """Mostly as many, with one element replaced."""
    value = bytes(value)
    if len(value) % 4 or not value or random.random() < 0.3:
        return damaged_bytes(value, random)
    width = random.choice([4, 8]) if len(value) % 8 == 0 else 4
    at, number = random.randrange(0, len(value), width), random.choice(NUMBERS) % 2 ** (8 * width)
    return value[:at] + number.to_bytes(width, random.choice(["little", "little", "big"])) + value[at + width :]


def _change_one(tree, random):
    slots = list(_slots(tree))
    numbers = [slot for slot in slots if isinstance(slot[2], int | float | bytes | memoryview)]
    # Most other changes are refused before an op sees them.
    holder, key, value = random.choice(numbers if numbers and random.random() < 0.5 else slots)
    # Another value of the same kind makes cycles, duplicates and wrong dtypes; an ancestor makes deep nesting.
    twin = copy.deepcopy if not isinstance(value, memoryview) else bytes
    others = [item for _, name, item in slots if type(item) is type(value) and (name == key or random.random() < 0.3)]
    roll = random.random()
    if roll < 0.15:
        _remove(holder, key)
    elif roll < 0.3 and isinstance(tree, list) and isinstance(tree[0], dict):
        _put(holder, key, copy.deepcopy(random.choice(STRAYS)))
    elif _is_list(value) and len(value):
        value.insert(random.randrange(len(value) + 1), copy.copy(random.choice(value)))
    elif isinstance(value, Message):
        for _ in range(random.choice([1, 1, 4])):
            value.CopyFrom(twin(random.choice(others)))
    elif isinstance(value, bool):
        _put(holder, key, not value)
    elif isinstance(value, int):
        _put(holder, key, random.choice([random.choice(NUMBERS), random.randrange(24), value + 1, value - 1]))
    elif isinstance(value, float):
        _put(holder, key, random.choice(FLOATS))
    elif isinstance(value, bytes | memoryview):
        _put(holder, key, _other_bytes(value, random))
    elif isinstance(value, str) and roll < 0.55:
        _put(holder, key, damaged_bytes(value.encode(), random).decode() if roll < 0.4 else random.choice(TEXTS))
    else:
        _put(holder, key, twin(random.choice(others)))


def mutant(seed, random):
    """The seed's files, with one of them damaged."""
    while seed.parse is not None and random.random() < 0.75:
        tree = seed.parse()
        try:
            for _ in range(random.choice([1, 1, 1, 2, 4])):
                _change_one(tree, random)
            return seed.files | seed.encode(tree)
        except (AttributeError, IndexError, OverflowError, TypeError, ValueError, struct.error):
            continue  # the format cannot hold that change
    name = random.choice([*seed.files, *[seed.entry] * (seed.entry in seed.files)])
    return seed.files | {name: damaged_bytes(seed.files[name], random)}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _feeds(graph, seed):
    feeds = {}
    for item in graph.inputs:
        shape = [size if isinstance(size, int) else 2 for size in item.shape or ()]
        if item.name in seed.feeds:
            feeds[item.name] = seed.feeds[item.name]
        elif len(shape) < 32 and math.prod(max(size, 1) for size in shape) < 10**4:
            feeds[item.name] = np.ones(shape, item.dtype)
    return feeds


def _run(graph, feeds, engine):
    graph.run(feeds, engine=engine)
    if graph._data.training is not None:
        uf.Trainer.from_config(graph, engine).fit({"x": feeds.get("x")}, 2, batch_size=2, resume=True)


def verdict(seed, folder, engine="reference"):
    """The word "refused", "failed" or "ran", and the error if there was one. Any other exception is a fault."""
    path = folder / seed.entry
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            graph = (uf.nd4j.read_array if path.suffix == ".bin" else uf.load)(path)
        except uf.ModelFileError as error:
            _, named, cause = str(error).partition(repr(str(path)))
            if not named or len(cause) < 10:
                raise AssertionError(f"expected the file's name and a cause in: {error}") from error
            return "refused", error
        if isinstance(graph, uf.Graph):
            try:
                with small_machine():
                    _run(graph, _feeds(graph, seed), engine)
            except uf.UnfreezeError as error:
                return "failed", error
    return "ran", None
