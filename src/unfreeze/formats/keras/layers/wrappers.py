"""Layers that hold other layers."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.variable import rank
from unfreeze.formats.keras import wiring
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.recurrent import heeded_mask
from unfreeze.formats.keras.model import MODEL, flattened, mapped
from unfreeze.formats.keras.rules import Slot, rule

_MERGERS: dict[str, Any] = {
    "concat": lambda forward, backward: ops.concatenate([forward, backward], -1),
    "sum": ops.add,
    "mul": ops.multiply,
    "ave": lambda forward, backward: (forward + backward) / 2,
}


@rule(MODEL, casts=False)
def model(call: Call, inputs: Any) -> Any:
    call.ignore(*call.attributes)
    wired = call.layer.wiring
    assert wired is not None
    links, tensors = flattened(wired.inputs), flattened(inputs)
    if isinstance(inputs, dict) and not isinstance(wired.inputs, dict) and all(x.layer in inputs for x in links):
        tensors = [inputs[link.layer] for link in links]
    else:
        tensors = [_masked(call, x, mask) for x, mask in zip(tensors, call.masks, strict=True)]
    if len(links) == 1 and links[0].result is None:  # a Sequential model hands on whatever it gets
        tensors = [tensors if len(tensors) > 1 else tensors[0]]
    if len(links) != len(tensors):
        raise ValueError(f"expected {len(links)} inputs, got {len(tensors)}")
    given = dict(zip(map(wiring.key_of, links), tensors, strict=True))
    with limits.nested():
        results = flattened(wiring.evaluate(call.translation, wired, wired.outputs, given, call.training))
    return results if len(results) > 1 else results[0]


def _masked(call: Call, x: Any, mask: Any) -> Any:
    return x if mask is None or mask is call.mask_of(x) else call.with_mask(ops.identity(x), mask)


@rule("TimeDistributed", casts=False)
def time_distributed(call: Call, inputs: Any) -> Any:
    first = flattened(inputs)[0]

    def merged(x: Any) -> Any:
        return ops.reshape(x, [ops.size(x, (0, 1)), *(ops.size(x, axis) for axis in range(2, rank(x)))])

    def parted(y: Any) -> Any:
        return ops.reshape(y, [ops.size(first, 0), ops.size(first, 1), *(ops.size(y, n) for n in range(1, rank(y)))])

    if call.layer.parts["layer"].kind == "Dense":  # it takes any rank, and stays a head that can be replaced
        y = call.run("layer", first)
        call.translation.masks.pop(y, None)
        return call.with_mask(y, call.mask if call.major < 3 else None)
    has_inner_mask = call.mask is not None and rank(call.mask) > 2
    inner = call.run("layer", mapped(merged, inputs), mask=merged(call.mask) if has_inner_mask else None)
    results = mapped(parted, inner)
    if call.major < 3 and (mask := call.mask_of(flattened(inner)[0])) is not None:
        call.with_mask(flattened(results)[0], parted(mask))
    elif call.major < 3 and call.mask is not None:
        call.with_mask(flattened(results)[0], ops.any(call.mask, range(2, rank(call.mask))))
    return results


@rule("Bidirectional")
def bidirectional(call: Call, inputs: Any, initial_state: Any = None, constants: None = None) -> Any:
    x, *states = flattened(inputs)
    states = states or [state for state in flattened(initial_state) if state is not None]
    config, half, sides = call.layer.parts["forward_layer"].config, len(states) // 2, []
    for key, own in (("forward_layer", states[:half]), ("backward_layer", states[half:])):
        if call.version >= (2, 2, 4) and not call.translation.source.is_multi_backend:  # whatever the config says
            call.layer.parts[key].config["zero_output_for_mask"] = bool(config.get("return_sequences"))
        sides.append(flattened(call.run(key, x, initial_state=own, mask=heeded_mask(call, states))))
    (forward, *forward_states), (backward, *backward_states) = sides
    if config.get("return_sequences"):
        backward = ops.flip(backward, 0 if config.get("time_major") else 1)
    mode = call.get("merge_mode", "concat")
    outputs = [forward, backward] if mode is None else [_MERGERS[mode](forward, backward)]
    for output in outputs if config.get("return_sequences") else ():
        call.with_mask(output, call.mask)
    results = [*outputs, *forward_states, *backward_states]
    return results if len(results) > 1 else results[0]


@rule("SpectralNormalization", slots=lambda layer, major: [Slot("vector_u", is_learned=False)])
def spectral_normalization(call: Call, x: Any) -> Any:
    """The file holds the kernel as the last step normalised it."""
    call.ignore("power_iterations")
    call.translation.idle_in_training["SpectralNormalization layers"] = None
    return call.run("layer", x)
