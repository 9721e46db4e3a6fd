"""One call of a layer, as its rule sees it, and what all the calls in a model share."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, open_body
from unfreeze.formats.importing.errors import blaming
from unfreeze.formats.importing.nodes import ForeignNode
from unfreeze.formats.keras.model import Layer, flattened, mapped
from unfreeze.formats.keras.rules import Function, Rule, built_in_rule, key_of, user_rule
from unfreeze.formats.keras.source import Source
from unfreeze.formats.keras.weights import Weight, Weights
from unfreeze.ops.nn.tuning import dropout_site

_HARMLESS = {
    *("name", "trainable", "dtype", "autocast", "batch_input_shape", "batch_shape", "input_dtype", "input_shape"),
    *("input_length", "input_dim", "seed", "unroll", "implementation", "unit_forget_bias", "use_cudnn", "sparse"),
    *("lora_rank", "lora_alpha", "build_input_shape"),
}
"""Settings for building, training or speed, which do not change what a layer computes."""
_HARMLESS_ENDINGS = ("initializer", "regularizer", "constraint")


@dataclass
class Translation:
    source: Source
    weights: Weights
    graph: GraphData = field(default_factory=GraphData)
    variables: dict[Weight, Variable] = field(default_factory=dict)
    masks: dict[Variable, Variable] = field(default_factory=dict)
    """Which positions of a tensor count. As in Keras, this travels with the tensor."""
    published: set[Variable] = field(default_factory=set)
    """The results that are named after their layers."""
    activities: list[tuple[Variable, Any]] = field(default_factory=list)
    """Results, each with the regulariser that penalises it."""
    fixed_statistics: set[Variable] = field(default_factory=set)
    """Those of the batch norms that stay in inference mode."""
    unbiased_variances: set[Variable] = field(default_factory=set)
    """The moving variances that get Bessel's correction."""
    idle_in_training: dict[str, None] = field(default_factory=dict)
    """What Keras would do in training mode and a step here does not."""
    convolves: bool = False

    def variable(self, weight: Weight) -> Variable:
        if weight not in self.variables:
            array = self.source.arrays[weight.paths[0]]
            if dtypes.is_float(array.dtype) and (dtype := weight.layer.dtype) is not None:
                array = array.astype(dtype, copy=False)
            self.variables[weight] = self.graph.add_stored(self.graph.fresh_name(weight.name), "constant", array)
        return self.variables[weight]

    def publish(self, result: Variable, name: str) -> Variable:
        if result.kind != "result" or result in self.published:
            result = self.with_mask(ops.identity(result), self.masks.get(result))
        self.published.add(result)
        reserved, self.graph.reserved_names = self.graph.reserved_names, ()
        if result.name != name:
            result.rename(self.graph.fresh_name(name))
        self.graph.reserved_names = reserved
        return result

    def with_mask(self, result: Variable, mask: Variable | None) -> Variable:
        if mask is not None:
            self.masks[result] = mask if mask.dtype == np.bool_ else ops.cast(mask, "bool")
        return result

    def call(self, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any], training: bool | None) -> Any:
        """`training` is None where it is up to the trainer."""
        limits.count_pass()
        keywords = dict(keywords)
        stated, mask = keywords.pop("training", None), keywords.pop("mask", None)
        is_default = stated is False and (3,) <= self.source.version < (3, 16) and layer.wiring is None
        if (
            isinstance(stated, bool) and not is_default
        ):  # earlier releases of Keras 3 stored a False that `fit` overruled
            training = stated
        kind = key_of(layer)
        with blaming(f"{kind} layer {layer.path!r}", kind), self.graph.naming_nodes(layer.path):
            handler, rule = user_rule(layer), built_in_rule(layer)
            rule = Rule(_as_rule(handler)) if handler is not None else rule
            assert rule is not None
            if rule.casts and layer.family != "operation" and (dtype := layer.dtype) is not None:
                arguments, keywords = mapped(lambda item: self._cast(item, dtype), [arguments, keywords])
            call = Call(self, layer, arguments, mask, training)
            results = mapped(call.as_variable, _applied(rule.apply, call, arguments, keywords))
            if unread := call.unread():
                raise NotImplementedError(
                    f"its settings {unread} are not supported. If it is a class of your own, "
                    f"give its meaning with @unfreeze.keras.register({layer.kind!r})"
                )
        if rule.passes_mask and call.mask is not None:
            self.with_mask(flattened(results)[0], call.mask)
        if (regularizer := layer.config.get("activity_regularizer")) and open_body.get() is None:
            self.activities += [(result, regularizer) for result in flattened(results)]
        return results

    def _cast(self, item: Any, dtype: np.dtype[Any]) -> Any:
        if isinstance(item, Variable) and item.dtype != dtype and dtypes.is_float(item.dtype):
            return self.with_mask(ops.cast(item, dtype), self.masks.get(item))
        return item


def _applied(function: Function, call: Call, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(call, *arguments, **keywords)
    except TypeError as error:
        raise NotImplementedError(f"it is called in a way that is not supported ({error})") from None
    return function(call, *arguments, **keywords)


def _as_rule(handler: Function) -> Function:
    """A user's function takes the inputs, then the weights, and then the settings that it names."""
    parameters = inspect.signature(handler).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        settings = {**call.layer.config, **(call.layer.config.get("arguments") or {}), **keywords, "mask": call.mask}
        operands = [*flattened(arguments), *map(call.translation.variable, call.translation.weights.of(call.layer))]
        filled = [name for name, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD][: len(operands)]
        settings = {key: value for key, value in settings.items() if takes_all or key in parameters}
        settings = {key: value for key, value in settings.items() if key not in filled}
        call.ignore(*call.attributes)
        try:
            inspect.signature(handler).bind(*operands, **settings)
        except TypeError as error:
            shapes = [getattr(operand, "shape", ()) for operand in operands]
            raise ValueError(
                f"expected a handler that takes inputs and weights of the shapes {shapes}: {error}"
            ) from None
        results = handler(*operands, **settings)
        if not all(isinstance(result, Variable) for result in flattened(results)):
            raise ValueError(f"expected its handler to give variables, got {results!r:.60}")
        first = flattened(results)[0]
        if call.mask is not None and (first.shape or ())[: len(call.mask.shape or ())] == call.mask.shape:
            call.with_mask(first, call.mask)
        return results

    return apply


class Call(ForeignNode):
    """`get` and `require` read the layer's config."""

    def __init__(
        self, translation: Translation, layer: Layer, arguments: Sequence[Any], mask: Any, training: bool | None
    ) -> None:
        super().__init__(layer.kind, layer.config)
        self.translation, self.layer, self.training = translation, layer, training
        self.version, self.with_mask = translation.source.version, translation.with_mask
        self.major = self.version[0]
        inputs, given = flattened(list(arguments[:1])), flattened(mask)
        self.masks = [self.mask_of(item) for item in inputs]
        """One for each tensor of the first argument."""
        self.is_mask_stated = any(item is not None for item in given)
        if self.is_mask_stated:
            self.masks = [*given, *[None] * (len(inputs) - len(given))]
        self.mask: Any = self.masks[0] if self.masks else None

    def mask_of(self, x: Any) -> Any:
        return self.translation.masks.get(x) if isinstance(x, Variable) else None

    def literal(self, value: Any, dtype: Any = None) -> Variable:
        graph = self.translation.graph
        return graph.adopt(graph.literal(np.asarray(value, dtype)))

    def as_variable(self, value: Any) -> Variable:
        return value if isinstance(value, Variable) else self.literal(value)

    def unread(self) -> list[str]:
        """A setting that is switched off is taken to mean what the layer did before it had that setting."""
        names = [name for name in super().unread() if name not in _HARMLESS and not name.endswith(_HARMLESS_ENDINGS)]
        return [name for name in names if self.attributes[name] is not None and self.attributes[name] is not False]

    def weight(self, name: str, *shape: int | None) -> Any:
        """None if the layer has none of this name. `shape` is what the config says of its last sizes."""
        found = next((item for item in self.translation.weights.of(self.layer) if item.slot.name == name), None)
        if found is None:
            return None
        variable = self.translation.variable(found)
        actual = variable.shape or ()
        if len(actual) < len(shape) or any(a not in (None, b) for a, b in zip(shape[::-1], actual[::-1], strict=False)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"expected the shape of its {name} to end in ({wanted}), got {actual}")
        return variable

    def part(self, key: str) -> Call:
        """For reading the config and the weights of a layer inside this one."""
        return Call(self.translation, self.layer.parts[key], (), None, self.training)

    def run(self, key: str, *arguments: Any, **keywords: Any) -> Any:
        """Calls a layer inside this one."""
        return self.translation.call(self.layer.parts[key], arguments, keywords, self.training)

    def floats(self, x: Variable) -> Any:
        return x if dtypes.is_float(x.dtype) else ops.cast(x, self.layer.dtype or dtypes.FLOAT32)

    def dropout(self, x: Variable, rate: float, mask_shape: Any = None, alpha: bool = False) -> Any:
        if not 0 < rate < 1 or self.training is False:
            return x
        if self.training:
            return (ops.alpha_dropout if alpha else ops.dropout)(x, rate, mask_shape)
        return dropout_site(x, rate, mask_shape, alpha=alpha)

    @property
    def is_channels_first(self) -> bool:
        if (layout := self.get("data_format") or "channels_last") not in ("channels_first", "channels_last"):
            raise ValueError(f"expected the data_format channels_first or channels_last, got {layout!r}")
        return bool(layout == "channels_first")

    @property
    def rank(self) -> int:
        """The number of spatial axes that the class is named for."""
        return int(self.layer.kind.removesuffix("Transpose").removesuffix("Cell")[-2])

    def per_axis(self, name: str, default: int | None = None) -> list[int]:
        value = self.get(name) or default
        values: list[Any] = value if isinstance(value, list) else [value] * self.rank
        if len(values) != self.rank or not all(isinstance(item, int) and item > 0 for item in values):
            raise ValueError(f"expected {name} to be {self.rank} whole numbers above 0, got {value!r}")
        return values
