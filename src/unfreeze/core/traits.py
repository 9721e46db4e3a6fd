"""What passes need to know about an op besides its values. An op declares its traits where it is defined."""

from __future__ import annotations

import enum


class Trait(enum.Flag):
    FORWARDS = enum.auto()
    """Gives its first operand as it is."""
    CONVERTS = enum.auto()
    """Gives its operand in another dtype."""
    RESHAPES = enum.auto()
    """Gives the elements in the same order, under another shape."""
    PERMUTES = enum.auto()
    """Changes the order of the axes."""
    REORDERS = enum.auto()
    """Gives every element once, in another order."""
    REPEATS = enum.auto()
    """Gives every element, some more than once."""
    SLICES = enum.auto()
    """Gives regular parts of its first operand."""
    LOOKS_UP = enum.auto()
    """Gives the elements of its first operand that a tensor of indices names."""
    JOINS = enum.auto()
    """Puts tensors side by side."""
    CHOOSES = enum.auto()
    """Picks among the elements of its operands, in a way that a positive scale on all of them does not change."""

    ELEMENTWISE = enum.auto()
    """Arithmetic in which each element of the result comes from the operands' elements at its place."""
    COMMUTATIVE = enum.auto()
    COMPARES = enum.auto()
    SINGULAR_AT_ZERO = enum.auto()
    """It or its derivative has a pole at 0, so models add a small number first."""

    REDUCES = enum.auto()
    """Combines the elements along `axis`, and takes `keepdims`."""
    POOLS = enum.auto()
    """Combines the pixels in each window of a `(batch, channels, *spatial)` tensor."""
    CONTRACTS = enum.auto()
    """A product of matrices or tensors."""
    CONVOLVES = enum.auto()
    ATTENDS = enum.auto()
    RECURRENT = enum.auto()
    """A whole layer over time. Its operands `hidden` and `cell` are initial states, with a row for each example."""
    HOLDS_WEIGHTS = enum.auto()
    """A stored tensor that it reads as a learned operand is a weight, whatever its size."""

    KEEPS_VALUES = FORWARDS | CONVERTS
    ARRANGES = FORWARDS | RESHAPES | PERMUTES | REORDERS | REPEATS | SLICES
    """Each element of the result is one of the first operand's, and no other tensor's values say which."""
    SELECTS = SLICES | LOOKS_UP


NO_TRAITS = Trait(0)
