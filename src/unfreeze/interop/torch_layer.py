"""A graph as a module of PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import EngineError, FeedError
from unfreeze._util.extras import import_extra
from unfreeze.core.dtypes import Array, DType
from unfreeze.interop.bridge import Bridge, in_order
from unfreeze.interop.functions import BY_KEY, Function, flagged

torch = import_extra("torch", "torch", "to_torch")


def _dtype(dtype: DType) -> Any:
    if not isinstance(found := getattr(torch, dtype.name, None), torch.dtype):
        raise FeedError(f"PyTorch has no dtype {dtype}; convert the graph with astype")
    return found


def _as_array(tensor: Any, dtype: DType) -> Array:
    """In the same memory. NumPy's DLPack does not know bfloat16 and its kin, so they cross as integers."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if dtype.isbuiltin == 1:
        return np.from_dlpack(tensor)
    return np.from_dlpack(tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))).view(dtype)


def _as_tensor(array: Array) -> Any:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.isbuiltin == 1:
        return torch.from_dlpack(array)
    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(_dtype(array.dtype))


def _run(key: str, tensors: Sequence[Any]) -> list[Any]:
    function = BY_KEY[key]
    dtypes = (item.dtype for item in (*function.inputs, *function.hints))
    return list(map(_as_tensor, function(list(map(_as_array, tensors, dtypes)))))


def _run_on_shapes(key: str, tensors: Sequence[Any]) -> list[Any]:
    function = BY_KEY[key]
    shapes = function.result_shapes(_shapes(tensors[: len(function.inputs)]))
    return [torch.empty(shape, dtype=_dtype(item.dtype)) for item, shape in zip(function.results, shapes, strict=True)]


def _shapes(tensors: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(map(int, tensor.shape)) for tensor in tensors)


# As an operator, a run is one opaque step to whatever traces a program.
_OPERATOR = torch.library.custom_op(
    "unfreeze::run", _run, mutates_args=(), schema="(str key, Tensor[] tensors) -> Tensor[]"
)
_OPERATOR.register_fake(_run_on_shapes)


def _apply(function: Function, tensors: Sequence[Any]) -> tuple[Any, ...]:
    needed = tuple(tensor.requires_grad for tensor in tensors[: len(function.inputs)])
    results = _Call.apply(function.keeping(needed) if torch.is_grad_enabled() else function, *tensors)
    return tuple(results[: len(function.results)])


def _scattered(values: Sequence[Any], flags: Sequence[bool], count: int) -> tuple[Any, ...]:
    """`count` entries: the values where the flags are set, and None elsewhere."""
    rest = iter(values)
    return (*(next(rest) if flag else None for flag in flags), *[None] * (count - len(flags)))


class _Call(torch.autograd.Function):  # type: ignore[name-defined,misc]
    """Its derivatives are calls too, so they can be differentiated again."""

    @staticmethod
    def forward(function: Function, *tensors: Any) -> tuple[Any, ...]:
        return tuple(_OPERATOR(function.key, list(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        function, *tensors = inputs
        own, kept = tensors[: len(function.inputs)], output[len(function.outputs) :]
        ctx.function, ctx.shapes = function, [tensor.shape for tensor in output]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*own, *kept)
        ctx.save_for_forward(*own)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        function, count, saved = ctx.function, len(ctx.function.inputs), ctx.saved_tensors
        needed = tuple(ctx.needs_input_grad[1 : 1 + count])
        seeds = [
            torch.zeros(shape, dtype=_dtype(item.dtype)) if cotangent is None else cotangent
            for item, shape, cotangent in zip(function.outputs, ctx.shapes, cotangents, strict=False)
        ]
        arguments = [*saved[:count], *flagged(seeds, function.are_floats), *saved[count:]]
        gradients = _apply(function.pullback(needed), arguments) if any(needed) else ()
        return None, *_scattered(gradients, needed, count + len(function.hints))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        function, count = ctx.function, len(ctx.function.inputs)
        inputs = ctx.saved_tensors[:count]
        moving = tuple(x.is_floating_point() and t is not None for x, t in zip(inputs, tangents, strict=False))
        found = _apply(function.pushforward(moving), [*inputs, *flagged(tangents[:count], moving)])
        return _scattered(found, function.are_floats, len(function.results))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], function: Function, *tensors: Any) -> tuple[Any, ...]:
        """One by one, as nothing says that the graph treats the rows of a batch apart."""
        rows = []
        for row in range(info.batch_size):
            picked = [x if axis is None else x.select(axis, row) for x, axis in zip(tensors, axes[1:], strict=True)]
            rows.append(_apply(function, picked))
        results = tuple(torch.stack(column) for column in zip(*rows, strict=True))
        return results, (0,) * len(results)


def _converted(name: str, value: Any, dtype: DType) -> Any:
    tensor, wanted = value if isinstance(value, torch.Tensor) else torch.as_tensor(value), _dtype(dtype)
    if tensor.device.type != "cpu":
        raise EngineError(
            f"{name!r} is on the device {str(tensor.device)!r}, but a graph inside PyTorch runs on the CPU; "
            "keep this module there, and call it with tensor.cpu()"
        )
    if tensor.is_floating_point() and not (wanted.is_floating_point or wanted.is_complex):
        raise FeedError(f"expected {dtype} for {name!r}, got {tensor.dtype}; convert it first")
    return tensor if tensor.dtype == wanted else tensor.to(wanted)


def _call(key: str, *values: Any) -> tuple[Any, ...]:
    bridge = BY_KEY[key]
    tensors = [_converted(bridge.name_of(place), value, bridge.dtypes[place]) for place, value in enumerate(values)]
    return _apply(bridge.function_for(_shapes(tensors)), tensors)


torch.compiler.allow_in_graph(_call)


class GraphModule(torch.nn.Module):  # type: ignore[name-defined,misc]
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        self._paths = [self._add(name, _as_tensor(np.array(bridge.graph[name].value))) for name in bridge.parameters]

    def _add(self, name: str, tensor: Any) -> tuple[str, ...]:
        """Dots in the name become modules, so that `state_dict` has it as it is. A part that is taken gets a `_`."""
        owner, path, parts = self, [], name.split(".")
        for place, part in enumerate(parts, 1):
            is_last = place == len(parts)
            while not part or (hasattr(owner, part) and (is_last or part not in dict(owner.named_children()))):
                part += "_"
            path.append(part)
            if not hasattr(owner, part):
                setattr(owner, part, torch.nn.Parameter(tensor) if is_last else torch.nn.Module())
            owner = getattr(owner, part)
        return tuple(path)

    def _weights(self) -> list[Any]:
        """Looked up each time, as `torch.func.functional_call` puts others in their place."""
        weights = []
        for path in self._paths:
            owner = self
            for part in path:
                owner = getattr(owner, part)
            weights.append(owner)
        return weights

    def forward(self, /, *args: Any, **named: Any) -> Any:
        bridge = self._bridge
        seed = [torch.randint(2**62, ())] if bridge.is_random else []
        results = _call(bridge.key, *in_order(bridge.declared, bridge.inputs, args, named), *self._weights(), *seed)
        return results[0] if len(results) == 1 else results

    def write_back(self) -> None:
        """Copies the parameters into the graph, which can then be saved."""
        for name, weight in zip(self._bridge.parameters, self._weights(), strict=True):
            variable = self._bridge.graph[name]
            variable.value = _as_array(weight.to("cpu", _dtype(variable.dtype)), variable.dtype)

    def extra_repr(self) -> str:
        return f"inputs={list(self._bridge.inputs)}"
