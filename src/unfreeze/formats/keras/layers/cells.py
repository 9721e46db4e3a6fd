"""One step of each recurrent layer. A layer such as LSTM has the config and the weights of its cell."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.keras.activations import activation, for_recurrent_op
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.convolution import filters_first, geometry
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot

_OLD_GATES = {"GRU": ("zrh", "zrh"), "LSTM": ("icfo", "ifco"), "ConvLSTM2D": ("icfo", "ifco")}
"""Keras 1 had weights for each gate: the order in which it stored them, and that in which Keras 2 joins them."""
_OLD_NAMES = {"kernel": "W", "recurrent_kernel": "U", "bias": "b"}


def cell_slots(layer: Layer, major: int) -> list[Slot]:
    if major == 1 and layer.kind in _OLD_GATES:
        return [Slot(f"{name}_{gate}") for gate in _OLD_GATES[layer.kind][0] for name in _OLD_NAMES.values()]
    names = list(_OLD_NAMES)[: 3 if layer.config.get("use_bias", True) else 2]
    return [Slot(name, folder="" if layer.kind.endswith("Cell") else "cell") for name in names]


class Cell(ABC):
    """Sequences have time first. What does not depend on the state is computed for all steps at once."""

    gates, state_count = 1, 1

    def __init__(self, call: Call) -> None:
        call.ignore("use_bias")
        self.call, self.units = call, call.get("units") or call.require("filters")
        self.kernel, self.recurrent_kernel, self.bias = map(self._weight, _OLD_NAMES)
        self.activation = activation(call, default="tanh")
        self.gate = activation(call, "recurrent_activation", "sigmoid")

    def _weight(self, name: str) -> Any:
        call = self.call
        if call.major == 1 and call.layer.kind in _OLD_GATES:
            axis = 0 if name == "bias" or call.is_channels_first else -1
            gates = _OLD_GATES[call.layer.kind][1]
            return ops.concatenate([call.weight(f"{_OLD_NAMES[name]}_{gate}") for gate in gates], axis)
        return call.weight(name) if call.layer.kind.startswith("CuDNN") else call.weight(name, self.gates * self.units)

    def projected(self, x: Any) -> Any:
        return ops.linear(x, self.kernel, self.bias)

    def state_shape(self, projected: Any) -> list[Any]:
        return [ops.size(projected, 1), self.units]

    @abstractmethod
    def step(self, projected: Any, recalled: Any, states: list[Any]) -> list[Any]:
        """The new states, of which the first is the output. `recalled` is the last output after dropout."""

    def whole(self, x: Any, states: list[Any]) -> Any:
        """The outputs and the last states by one op, which engines and ONNX know. None if there is no such op."""
        return None

    def _activations(self, *keys: str) -> list[Any]:
        return [for_recurrent_op(self.call, key, "tanh" if key == "activation" else "sigmoid") for key in keys]


class SimpleCell(Cell):
    def step(self, projected: Any, recalled: Any, states: list[Any]) -> list[Any]:
        return [self.activation(projected + recalled @ self.recurrent_kernel)]

    def whole(self, x: Any, states: list[Any]) -> Any:
        if None in (activations := self._activations("activation")):
            return None
        return ops.rnn(x, self.kernel, self.recurrent_kernel, self.bias, *states, activations=activations)


class GruCell(Cell):
    """Its gates are the update, the reset and the candidate."""

    gates = 3

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # The default changed with TensorFlow 2, but every version that has the setting stores it.
        self.reset_after, self.recurrent_bias = bool(call.get("reset_after")), None
        if call.layer.kind.startswith("CuDNN"):
            self.kernel, self.recurrent_kernel = _from_cudnn(self)
            self.reset_after, self.bias = True, ops.reshape(self.bias, [2, -1])
        if self.bias is not None and rank(self.bias) != 1 + self.reset_after:
            raise ValueError(f"expected a bias that suits reset_after={self.reset_after}, got one of {self.bias.shape}")
        if self.bias is not None and self.reset_after:
            self.bias, self.recurrent_bias = self.bias[0], self.bias[1]
        self.for_gates, self.for_candidate = ops.split(self.recurrent_kernel, [2 * self.units, self.units], 1)

    def step(self, projected: Any, recalled: Any, states: list[Any]) -> list[Any]:
        seen = ops.split(projected, 3, -1)
        if self.reset_after:
            kept = ops.split(ops.linear(recalled, self.recurrent_kernel, self.recurrent_bias), 3, -1)
        else:
            kept = ops.split(recalled @ self.for_gates, 2, -1)
        update, reset = self.gate(seen[0] + kept[0]), self.gate(seen[1] + kept[1])
        memory = reset * kept[2] if self.reset_after else (reset * recalled) @ self.for_candidate
        return [update * states[0] + (1 - update) * self.activation(seen[2] + memory)]

    def whole(self, x: Any, states: list[Any]) -> Any:
        if None in (activations := self._activations("recurrent_activation", "activation")):
            return None
        kernel, recurrent_kernel, bias, recurrent_bias = map(
            _reset_first, (self.kernel, self.recurrent_kernel, self.bias, self.recurrent_bias)
        )
        settings: dict[str, Any] = {"reset_after": self.reset_after, "activations": activations}
        return ops.gru(
            x, kernel, recurrent_kernel, bias, states[0] if states else None, recurrent_bias=recurrent_bias, **settings
        )


def _reset_first(weight: Any) -> Any:
    if weight is None:
        return None
    update, reset, candidate = ops.split(weight, 3, -1)
    return ops.concatenate([reset, update, candidate], -1)


def _from_cudnn(cell: Cell) -> tuple[Any, Any]:
    """cuDNN has each gate's matrix transposed, under the shape of one that is not."""

    def turned(matrix: Any) -> Any:
        blocks = ops.split(matrix, cell.gates, 1)
        return ops.concatenate([ops.transpose(ops.reshape(block, block.shape[::-1])) for block in blocks], 1)

    return turned(cell.kernel), turned(cell.recurrent_kernel)


class LstmCell(Cell):
    gates, state_count = 4, 2
    channel_axis = -1

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        if call.layer.kind.startswith("CuDNN"):
            self.kernel, self.recurrent_kernel = _from_cudnn(self)
            self.bias = ops.add(*ops.split(self.bias, 2))

    def _recurrence(self, recalled: Any) -> Any:
        return recalled @ self.recurrent_kernel

    def step(self, projected: Any, recalled: Any, states: list[Any]) -> list[Any]:
        admit, forget, candidate, emit = ops.split(projected + self._recurrence(recalled), 4, self.channel_axis)
        memory = self.gate(forget) * states[1] + self.gate(admit) * self.activation(candidate)
        return [self.gate(emit) * self.activation(memory), memory]

    def whole(self, x: Any, states: list[Any]) -> Any:
        if None in (activations := self._activations("recurrent_activation", "activation", "activation")):
            return None
        return ops.lstm(x, self.kernel, self.recurrent_kernel, self.bias, *states, activations=activations)


class ConvLstmCell(LstmCell):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.kernel, self.recurrent_kernel = (
            filters_first(call, item) for item in (self.kernel, self.recurrent_kernel)
        )
        self.channel_axis = 1 if call.is_channels_first else -1

    def _convolved(self, x: Any, *weights: Any, **settings: Any) -> Any:
        image = ops.moveaxis(x, self.channel_axis, 1)
        return ops.moveaxis(ops.conv(image, *weights, **settings), 1, self.channel_axis)

    def projected(self, x: Any) -> Any:
        frames = ops.reshape(x, [ops.size(x, (0, 1)), ops.shape(x)[2:]])
        y = self._convolved(frames, self.kernel, self.bias, **geometry(self.call))
        return ops.reshape(y, [ops.shape(x)[:2], ops.shape(y)[1:]])

    def state_shape(self, projected: Any) -> list[Any]:
        shape: list[Any] = [ops.size(projected, axis) for axis in range(1, rank(projected))]
        shape[self.channel_axis] = self.units
        return shape

    def _recurrence(self, recalled: Any) -> Any:
        is_theano = self.call.translation.source.backend == "theano"
        return self._convolved(recalled, self.recurrent_kernel, padding="same_lower" if is_theano else "same")

    def whole(self, x: Any, states: list[Any]) -> Any:
        return None


CELLS: dict[str, type[Cell]] = {
    **dict.fromkeys(("SimpleRNN", "SimpleRNNCell"), SimpleCell),
    **dict.fromkeys(("GRU", "GRUCell", "CuDNNGRU"), GruCell),
    **dict.fromkeys(("LSTM", "LSTMCell", "CuDNNLSTM"), LstmCell),
    **dict.fromkeys(("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"), ConvLstmCell),
}
