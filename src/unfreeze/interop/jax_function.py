"""A graph as a function of JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze._util.errors import EngineError, FeedError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.interop.bridge import Bridge, in_order
from unfreeze.interop.functions import Function, flagged

jax = import_extra("jax", "jax", "to_jax")


def _as_array(array: Any, dtype: DType) -> Array:
    """In the same memory, unless JAX had to narrow the dtype. NumPy's DLPack does not know bfloat16."""
    shared = np.from_dlpack(array) if array.dtype.isbuiltin == 1 else np.asarray(array)
    return shared.astype(dtype, copy=False)


class _Host:
    """Runs a function for XLA. It compares by that function, so that a second call compiles nothing."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __hash__(self) -> int:
        return hash(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Host) and other.function is self.function

    def __call__(self, *arrays: Any) -> list[Array]:
        wanted = (item.dtype for item in (*self.function.inputs, *self.function.hints))
        results = self.function(list(map(_as_array, arrays, wanted)))
        return [result.astype(jax.dtypes.canonicalize_dtype(result.dtype), copy=False) for result in results]


def _run(function: Function, *arrays: Any) -> list[Any]:
    shapes = function.result_shapes(tuple(array.shape for array in arrays[: len(function.inputs)]))
    types = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(item.dtype))
        for item, shape in zip(function.results, shapes, strict=True)
    ]
    # One by one under vmap, as nothing says that the graph treats the rows of a batch apart.
    return list(jax.pure_callback(_Host(function), types, *arrays, vmap_method="sequential"))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["needed"])
@dataclass
class _Saved:
    arrays: list[Any]
    needed: tuple[bool, ...]


def _forward(function: Function, *primals: Any) -> tuple[list[Any], _Saved]:
    count, arrays = len(function.inputs), [primal.value for primal in primals]
    needed = tuple(
        x.perturbed and dtypes.is_float(item.dtype) for x, item in zip(primals, function.inputs, strict=False)
    )
    results = _apply(function.keeping(needed), *arrays)
    kept = map(jax.lax.stop_gradient, results[len(function.outputs) :])
    return results[: len(function.results)], _Saved([*arrays[:count], *kept], needed)


def _backward(function: Function, saved: _Saved, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    count, zero = len(function.inputs), jax.custom_derivatives.SymbolicZero
    floats = flagged(cotangents[: len(function.outputs)], function.are_floats)
    if not (floats and any(saved.needed)):
        return (None,) * (count + len(function.hints))
    seeds = [jax.numpy.zeros(item.shape, item.dtype) if isinstance(item, zero) else item for item in floats]
    pullback = function.keeping(saved.needed).pullback(saved.needed)
    gradients = iter(_apply(pullback, *saved.arrays[:count], *seeds, *saved.arrays[count:]))
    return *(next(gradients) if flag else None for flag in saved.needed), *[None] * len(function.hints)


# Both passes go through `_apply` themselves, so they can be differentiated again.
_apply = jax.custom_vjp(_run, nondiff_argnums=(0,))
_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def _converted(name: str, value: Any, dtype: DType) -> Any:
    array = jax.numpy.asarray(value)
    if not isinstance(array, jax.core.Tracer) and (devices := [x for x in array.devices() if x.platform != "cpu"]):
        raise EngineError(
            f"{name!r} is on the device {devices[0]}, but a graph inside JAX runs on the CPU; "
            "move it with jax.device_put(x, jax.devices('cpu')[0])"
        )
    if dtypes.is_float(array.dtype) and dtype.kind in "biu":
        raise FeedError(f"expected {dtype} for {name!r}, got {array.dtype}; convert it first")
    return array.astype(jax.dtypes.canonicalize_dtype(dtype))


def function_of(bridge: Bridge) -> tuple[Callable[..., Any], dict[str, Any]]:
    def function(parameters: Mapping[str, Any], /, *args: Any, **named: Any) -> Any:
        if not isinstance(parameters, Mapping):
            raise FeedError("expected the parameters that to_jax returned as the first argument, and then the inputs")
        if missing := [name for name in bridge.parameters if name not in parameters]:
            raise FeedError(f"missing the parameters {listed(missing)}; pass all that to_jax returned")
        seed = [named.pop("random_seed", 0)] if bridge.is_random else []
        values = in_order(bridge.declared, bridge.inputs, args, named)
        values += [*(parameters[name] for name in bridge.parameters), *seed]
        arrays = [_converted(bridge.name_of(place), value, bridge.dtypes[place]) for place, value in enumerate(values)]
        results = _apply(bridge.function_for(tuple(array.shape for array in arrays)), *arrays)
        return results[0] if len(results) == 1 else tuple(results)

    host = jax.devices("cpu")[0]
    return function, {name: jax.device_put(bridge.graph[name].value, host) for name in bridge.parameters}
