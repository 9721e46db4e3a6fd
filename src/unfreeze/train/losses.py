"""Losses. Like ops, they compute at once on arrays and add nodes on variables."""

from unfreeze.ops import cross_entropy

__all__ = ["cross_entropy"]
