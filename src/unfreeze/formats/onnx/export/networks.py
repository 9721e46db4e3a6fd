"""Activations, normalisation, convolution, pooling and images."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.export.target import RULES, InexpressibleError, Target, computed, known, rule, vector
from unfreeze.ops.nn.windows import Sweep, fill_value, per_axis, sweeps

_PADDINGS = {"same": "SAME_UPPER", "same_lower": "SAME_LOWER"}
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "elu": ("Elu", {"alpha": "alpha"}),
    "hard_sigmoid": ("HardSigmoid", {"slope": "alpha", "offset": "beta"}),
    "hard_swish": ("HardSwish", {}),
    "leaky_relu": ("LeakyRelu", {"negative_slope": "alpha"}),
    "selu": ("Selu", {}),
    "softplus": ("Softplus", {}),
}


def has_fast_kernels(x: Variable) -> bool:
    """Runtimes have most layers only up to float32. For the rest, a composite's body is exact."""
    return dtypes.is_narrow_float(x.dtype) or x.dtype == dtypes.FLOAT32


def _activation(op_type: str, names: dict[str, str], target: Target, x: Variable, **attributes: float) -> Any:
    settings: dict[str, Any] = {names[name]: float(value) for name, value in attributes.items()}
    return target.emit(op_type, x, **settings) if has_fast_kernels(x) else None


RULES.update({name: functools.partial(_activation, *spelling) for name, spelling in _ACTIVATIONS.items()})


@rule("relu")
def _relu(target: Target, x: Variable) -> Any:
    return target.emit("Relu", x) if dtypes.is_float(x.dtype) else None


@rule("relu6")
def _relu6(target: Target, x: Variable) -> Any:
    return ops.clip(x, 0, 6)


@rule("clip")
def _clip(target: Target, x: Variable, *bounds: Variable | None) -> Any:
    values = [known(bound) for bound in bounds if bound is not None]
    if x.dtype != dtypes.FLOAT32 or len(values) < 2 or any(v is None or v.shape or np.isnan(v) for v in values):
        return None
    return target.emit("Clip", x, *bounds)


@rule("gelu")
def _gelu(target: Target, x: Variable, approximate: bool) -> Any:
    return target.emit("Gelu", x, approximate="tanh" if approximate else None) if has_fast_kernels(x) else None


def _softmax(op_type: str, target: Target, x: Variable, axis: Any) -> Any:
    if op_type == "LogSoftmax" and not has_fast_kernels(x):
        return None  # in float64, ONNX Runtime makes finite numbers of a row with a NaN
    is_last = axis == -1 or (x.shape is not None and axis == len(x.shape) - 1)
    return target.emit(op_type, x, axis=axis) if isinstance(axis, int) and (is_last or target.opset >= 13) else None


RULES.update(softmax=functools.partial(_softmax, "Softmax"), log_softmax=functools.partial(_softmax, "LogSoftmax"))


def _normalization(op_type: str, target: Target, x: Variable, scale: Any, *bias: Any, axis: int, epsilon: float) -> Any:
    operands = [item for item in (scale, *bias) if item is not None]
    if scale is None or x.shape is None or not has_fast_kernels(x):
        return None
    if any(type_of(item).sizes != sizes_of(x)[axis:] for item in operands):
        return None
    return target.emit(op_type, x, *operands, axis=axis, epsilon=float(epsilon))


RULES.update(layer_norm=functools.partial(_normalization, "LayerNormalization"))


@rule("batch_norm")
def _batch_norm(target: Target, x: Variable, *vectors: Variable | None, axis: int, epsilon: float) -> Any:
    fits = all(item is not None and item.dtype == x.dtype and item.shape == (x.shape or ())[1:2] for item in vectors)
    if axis != 1 or not fits or not has_fast_kernels(x):
        return None
    return target.emit("BatchNormalization", x, *vectors, epsilon=float(epsilon))


@rule("dropout_site")
def _dropout_site(target: Target, x: Variable, rate: Variable, mask_shape: Any, seed: Any, alpha: bool) -> Any:
    """In inference mode, but with its rate, so that the file can be fine-tuned again."""
    ratio = known(rate)
    if alpha or mask_shape is not None or ratio is None or ratio.ndim or not 0 <= ratio < 1 or x.dtype != np.float32:
        return None
    if target.opset < 12:
        return target.emit("Dropout", x, ratio=float(ratio))
    return target.emit("Dropout", x, np.array(ratio, np.float32))


@rule("local_response_norm")
def _local_response_norm(target: Target, x: Variable, size: int, axis: int, **settings: float) -> Any:
    if (axis, rank(x), size % 2) != (1, 4, 1) or min(settings.values()) <= 0 or not has_fast_kernels(x):
        return None
    numbers: dict[str, Any] = {name: float(value) for name, value in settings.items()}
    return target.emit("LRN", x, size=size, **numbers)


def _sliding(count: int, strides: Any, dilations: Any, padding: Any) -> dict[str, Any] | None:
    """None where runtimes would refuse the attributes, or read them differently."""
    spread = per_axis(dilations, count, "dilations")
    attributes = {"strides": per_axis(strides, count, "strides"), "dilations": spread if max(spread) > 1 else None}
    if isinstance(padding, str):
        return None if max(spread) > 1 else attributes | {"auto_pad": _PADDINGS[padding]}
    pairs = [per_axis(pad, 2, "padding") for pad in per_axis(padding, count, "padding")]
    return attributes | {"pads": [pair[side] for side in (0, 1) for pair in pairs]}


def _explicit_padding(x: Variable, window: Sequence[Any], geometry: dict[str, Any]) -> dict[str, Any] | None:
    """The geometry with numbers for "same" where sizes are known. None where runtimes would crop instead."""
    if not isinstance(geometry["padding"], str):
        return geometry
    if x.shape is None or not all(isinstance(taps, int) for taps in window):
        return None
    axes = sweeps((1, *sizes_of(x)[2:], 1), window=window, ceil_mode=False, **geometry)
    if all(isinstance(size, int) for axis in axes for size in (axis.before, axis.after)):
        return geometry | {"padding": [(axis.before, axis.after) for axis in axes]}
    return geometry if all(axis.stride <= axis.taps for axis in axes) else None


@rule("conv")
def _conv(target: Target, x: Variable, weight: Variable, bias: Variable | None, groups: int, **geometry: Any) -> Any:
    explicit = _explicit_padding(x, sizes_of(weight)[2:], geometry)
    attributes = has_fast_kernels(x) and explicit and _sliding(rank(weight) - 2, **explicit)
    return target.emit("Conv", x, weight, bias, group=groups, **attributes) if attributes else None


@rule("conv_transpose")
def _conv_transpose(
    target: Target,
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    output_size: Variable | None,
    groups: int,
    output_padding: Any,
    **geometry: Any,
) -> Any:
    count = rank(weight) - 2
    if output_size is not None or isinstance(geometry["padding"], str) or not has_fast_kernels(x):
        return None
    attributes, extras = _sliding(count, **geometry), per_axis(output_padding, count, "output_padding")
    if attributes is None or any(extra >= step for extra, step in zip(extras, attributes["strides"], strict=True)):
        return None
    return target.emit("ConvTranspose", x, weight, bias, group=groups, output_padding=extras, **attributes)


@rule("max_pool", "avg_pool")
def _pool(
    target: Target,
    x: Variable,
    window: Any,
    strides: Any,
    ceil_mode: bool,
    count_padding: bool | None = None,
    **geometry: Any,
) -> Any:
    window = per_axis(window, rank(x) - 2 if isinstance(window, int) else len(window), "window")
    ceil_mode = ceil_mode and not isinstance(geometry["padding"], str)
    explicit = _explicit_padding(x, window, geometry | {"strides": window if strides is None else strides})
    attributes = explicit and _sliding(len(window), **explicit)
    if not attributes or not has_fast_kernels(x) or len(window) > 3:
        return None
    if any(pad >= taps for pad, taps in zip(attributes.get("pads", ()), [*window, *window], strict=False)):
        return None
    if ceil_mode and (count_padding or (target.opset < 22 and _may_start_in_padding(window, attributes))):
        return None
    attributes |= {"kernel_shape": window, "ceil_mode": int(ceil_mode)}
    if count_padding is None:
        return target.emit("MaxPool", x, **attributes)
    return target.emit("AveragePool", x, count_include_pad=int(count_padding), **attributes)


def _may_start_in_padding(window: Sequence[int], attributes: dict[str, Any]) -> bool:
    """Such a last window is dropped, but older opsets infer a shape that counts it."""
    ends = attributes["pads"][len(window) :]
    return any(step + pad > taps for step, pad, taps in zip(attributes["strides"], ends, window, strict=True))


@rule("resize")
def _resize(target: Target, x: Variable, size: Any, dynamic_scale: Any, region: Any, **options: Any) -> Any:
    """Only the common cases, on which runtimes agree with the standard."""
    method, coordinates = options["method"], options["coordinates"]
    axes = normalize_axes(range(2, rank(x)) if options["axes"] is None else options["axes"], rank(x))
    unusual = (
        options["antialias"] or options["subpixels"] or options["exclude_outside"] or options["aspect"] != "stretch"
    )
    if unusual or region is not None or dynamic_scale is not None or x.dtype != dtypes.FLOAT32 or rank(x) != 4:
        return None
    if coordinates not in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        return None
    if axes not in {"nearest": [(2, 3), (1, 2)], "linear": [(2, 3), (1, 2)], "cubic": [(2, 3)]}.get(method, []):
        return None
    if size is None:
        factors = np.broadcast_to(options["scale"], 2)
        if (factors % 1).any():
            return None
        size = ops.shape(x)[axes[0] : axes[1] + 1] * factors.astype(np.int64)
    size = ops.broadcast_to(vector(size), [2])
    if method == "nearest":  # runtimes find places in float32, which picks another pixel where they are on an edge
        before, after = (item.shape[axes[0] : axes[1] + 1] for item in (type_of(x), target.results[0]))
        if coordinates == "align_corners" or not all(
            any(new == old * factor for factor in (1, 2, 4, 8, 16)) for old, new in zip(before, after, strict=True)
        ):
            return None
    target.require(13)
    return target.emit(
        "Resize",
        x,
        None,
        None,
        ops.concatenate([ops.shape(x)[: axes[0]], size, ops.shape(x)[axes[1] + 1 :]]),
        mode=method,
        coordinate_transformation_mode=coordinates,
        nearest_mode=options["rounding"],
        cubic_coeff_a=float(options["cubic_coefficient"]),
    )


@rule("grid_sample")
def _grid_sample(target: Target, x: Variable, grid: Variable, method: str, padding: str, align_corners: bool) -> Any:
    if method != "linear" or rank(x) != 4 or not x.dtype == grid.dtype == dtypes.FLOAT32:
        return None
    return target.emit("GridSample", x, grid, padding_mode=padding, align_corners=int(align_corners))


@rule("non_max_suppression")
def _non_max_suppression(
    target: Target,
    boxes: Variable,
    scores: Variable,
    limit: Any,
    overlap_threshold: Variable,
    score_threshold: Any,
    soft_sigma: Variable,
    box_format: str,
) -> Any:
    if box_format == "overlaps" or (sigma := known(soft_sigma)) is None or sigma.any():
        raise InexpressibleError("ONNX suppresses boxes only outright, and by their own overlap")

    def setting(item: Any) -> Any:
        return item if item is None else as_dtype(ops.reshape(item, [1]), dtypes.FLOAT32)

    is_batched = rank(scores) == 3
    if not is_batched:
        boxes, scores = ops.expand_dims(boxes, 0), ops.expand_dims(scores, (0, 1))
    picks = target.emit(
        "NonMaxSuppression",
        as_dtype(boxes, dtypes.FLOAT32),
        as_dtype(scores, dtypes.FLOAT32),
        vector(ops.size(scores, -1) if limit is None else limit),
        setting(overlap_threshold),
        setting(score_threshold),
        type=TensorType(dtypes.INT64, (sizes.symbol(), 3)),
        center_point_box=int(box_format == "center"),
    )
    return picks if is_batched else picks[:, 2], ops.gather_nd(scores, picks)


def _tap_places(image: Variable, geometry: dict[str, Any]) -> list[Any]:
    """For each spatial axis, a `(windows, taps)` matrix of positions. Padding is one place, just past the end."""
    result = []
    sweep: Sweep
    symbols = [sizes.symbol() for _ in range(rank(image))]
    extents = {sizes.as_atom(symbol): ops.size(image, axis) for axis, symbol in enumerate(symbols)}
    for axis, sweep in enumerate(sweeps(symbols, **geometry), 1):
        extent = ops.size(image, axis)
        starts = ops.iota(computed(sweep.places, extents)) * sweep.stride - computed(sweep.before, extents)
        places = ops.expand_dims(starts, 1) + np.arange(sweep.taps) * sweep.dilation
        result.append(ops.where((places >= 0) & (places < extent), places, extent))
    return result


def _interleaved(count: int) -> list[int]:
    """The axes of `(batch, *places, *taps, channels)` with each tap axis moved behind its place axis."""
    return [0, *(axis + side for axis in range(1, count + 1) for side in (0, count)), 2 * count + 1]


@rule("windows")
def _windows(target: Target, x: Variable, fill: float, **geometry: Any) -> Any:
    axes = _tap_places(x, geometry)
    x = ops.pad(x, [(0, 0), *[(0, 1)] * len(axes), (0, 0)], value=fill_value(fill, x.dtype))
    for axis, places in reversed(list(enumerate(axes, 1))):
        x = ops.take(x, places, axis)
    return ops.transpose(x, np.argsort(_interleaved(len(axes))).tolist())


@rule("overlap_add")
def _overlap_add(target: Target, x: Variable, like: Variable, **geometry: Any) -> Any:
    axes = _tap_places(like, geometry)
    x = ops.transpose(x, _interleaved(len(axes)))
    for axis, places in enumerate(axes, 1):
        shape = (ops.shape(like)[:axis], ops.size(like, axis) + 1, ops.shape(x)[axis + 2 :])
        sums = ops.scatter_add(ops.broadcast_to(np.zeros((), x.dtype), shape), places, x, axis)
        x = ops.slice(sums, [0], [-1], [axis])
    return x


@rule("decode_image")
def _decode_image(target: Target, stream: Variable, pixel_format: str) -> Any:
    return target.emit("ImageDecoder", stream, pixel_format=pixel_format)
