"""For Keras files that need more than `unfreeze.load`: layers of your own, weights in a second file, regularisers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from unfreeze import formats
from unfreeze.api.graph import Graph, data_of, graph_around
from unfreeze.core.variable import Variable
from unfreeze.formats.keras.rules import USER_RULES
from unfreeze.formats.keras.training import total_penalty

__all__ = ["load", "penalty", "register"]

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def load(
    path: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    backend: Literal["tensorflow", "theano"] | None = None,
) -> Graph:
    """`unfreeze.load` with two more options.

    `weights` is the file that goes with an architecture in JSON. `backend` is the one that the model was trained on,
    which Keras 1 did not record. It matters for convolutions, as Theano flipped their kernels.
    """
    return graph_around(formats.load(path, weights=weights, backend=backend))


def register(name: str) -> Callable[[_Handler], _Handler]:
    """A decorator that makes a function the meaning of a layer in all files loaded from now on.

    `name` is that of a class, or of a single layer such as a Lambda. The function gets the layer's inputs, then its
    weights, and as keywords those entries of its config that it names, or its `mask`. It gives a variable or a tuple
    of them, made with `unfreeze.ops`. An activation is a function of `x`, and a loss one of the target and the output.
    """
    if not isinstance(name, str):
        raise TypeError(f"expected the name of a class or a layer, as in @register('Scale'), got {name!r}")

    def decorate(handler: _Handler) -> _Handler:
        USER_RULES[name] = handler
        return handler

    return decorate


def penalty(graph: Graph) -> Variable:
    """The sum of the file's regularisers, to add to a loss of your own. `Trainer.from_config` adds it by itself."""
    return total_penalty(data_of(graph))
