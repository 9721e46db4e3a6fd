"""Quantised tensors as floats, and float graphs as quantised ones."""

from unfreeze.passes.reals import real

__all__ = ["real"]
