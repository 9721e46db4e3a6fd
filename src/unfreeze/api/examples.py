"""Checks the examples that an eager graph computes from."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from unfreeze._util.errors import GraphError, StandInWarning
from unfreeze.core.feeds import check_shapes, converted_feed
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of


def attach(placeholder: Variable, example: Any) -> None:
    eager = graph_of(placeholder).eager
    if eager is None:
        if example is not None:
            raise GraphError(f"placeholder {placeholder.name!r}: only a Graph(eager=True) takes an example")
    elif example is None:
        shape = eager.stand_in(placeholder).shape
        message = f"{placeholder.name!r} has no example, so values are computed from ones of shape {shape}"
        warnings.warn(message, StandInWarning, stacklevel=3)
    else:
        array = copy.deepcopy(converted_feed(placeholder, example))
        check_shapes(eager.examples | {placeholder: array})
        eager.examples[placeholder] = array
        eager.forget()  # stand-ins take their sizes from the examples


def require_fit(placeholder: Variable, declared: TensorType) -> None:
    """Raises FeedError if the placeholder has an example that would no longer fit."""
    eager = graph_of(placeholder).eager
    if eager is not None and placeholder in eager.examples:
        redeclared = graph_of(placeholder).stand_in(placeholder, declared)
        check_shapes({redeclared if item is placeholder else item: array for item, array in eager.examples.items()})
