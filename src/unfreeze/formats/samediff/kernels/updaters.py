"""One step of each optimiser: from the gradient and the state to the amount to subtract and the new state.

The settings come as float arguments, or as scalar inputs after the state.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable
from unfreeze.formats.samediff.promotion import floats
from unfreeze.formats.samediff.table import F, I, Ts, kernel


def _updater(name: str, settings: int) -> Callable[[F], F]:
    """The rule takes tensors, then that many settings, and then `step` (counted from 1) if it needs one."""

    def register(rule: F) -> F:
        parameters = list(inspect.signature(rule).parameters)
        counts_steps = parameters[-1] == "step"
        names = parameters[:-1] if counts_steps else parameters
        tensors = len(names) - settings

        @kernel(name)
        def update(first: Variable, *others: Variable, values: Ts = (), iteration: I = 0) -> Any:
            inputs = floats(first, *others)
            given = [*inputs[:tensors], *([ops.reshape(item, ()) for item in inputs[tensors:]] or values[:settings])]
            if len(inputs) < tensors or len(given) != len(names):
                raise OpError(f"expected ({', '.join(names)}), got {len(inputs)} inputs and {len(values)} t_args")
            return rule(*given, iteration + 1) if counts_steps else rule(*given)

        return rule

    return register


def _average(old: Any, new: Any, decay: Any) -> Any:
    return old * decay + new * (1 - decay)


def _adam_step(mean: Any, power: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int) -> Any:
    return mean * (rate * (1 - beta2**step) ** 0.5 / (1 - beta1**step)) / (ops.sqrt(power) + epsilon)


@_updater("apply_sgd", 1)
def apply_sgd(weights: Any, gradient: Any, rate: Any) -> Any:
    return weights - gradient * rate


@_updater("sgd_updater", 1)
def sgd(gradient: Any, rate: Any) -> Any:
    return gradient * rate


@_updater("nesterovs_updater", 2)
def nesterov(gradient: Any, velocity: Any, rate: Any, momentum: Any) -> Any:
    new = velocity * momentum - gradient * rate
    return velocity * momentum - new * (1 + momentum), new


@_updater("ada_grad_updater", 2)
def adagrad(gradient: Any, total: Any, rate: Any, epsilon: Any) -> Any:
    total = total + gradient * gradient
    return gradient * rate / (ops.sqrt(total) + epsilon), total


@_updater("rms_prop_updater", 3)
def rmsprop(gradient: Any, power: Any, rate: Any, decay: Any, epsilon: Any) -> Any:
    power = _average(power, gradient * gradient, decay)
    return gradient * rate / (ops.sqrt(power) + epsilon), power


@_updater("ada_delta_updater", 2)
def adadelta(gradient: Any, power: Any, step_power: Any, decay: Any, epsilon: Any) -> Any:
    power = _average(power, gradient * gradient, decay)
    change = gradient * ops.sqrt(step_power + epsilon) / ops.sqrt(power + epsilon)
    return change, power, _average(step_power, change * change, decay)


@_updater("adam_updater", 4)
def adam(gradient: Any, power: Any, mean: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int) -> Any:
    mean, power = _average(mean, gradient, beta1), _average(power, gradient * gradient, beta2)
    return _adam_step(mean, power, rate, beta1, beta2, epsilon, step), power, mean


@_updater("adabelief_updater", 4)
def adabelief(gradient: Any, power: Any, mean: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int) -> Any:
    mean = _average(mean, gradient, beta1)
    power = _average(power, ops.square(gradient - mean), beta2) + epsilon
    return _adam_step(mean, power, rate, beta1, beta2, epsilon, step), power, mean


@_updater("ams_grad_updater", 4)
def amsgrad(
    gradient: Any, power: Any, mean: Any, peak: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int
) -> Any:
    mean, power = _average(mean, gradient, beta1), _average(power, gradient * gradient, beta2)
    peak = ops.maximum(peak, power)
    return _adam_step(mean, peak, rate, beta1, beta2, epsilon, step), power, mean, peak


@_updater("ada_max_updater", 4)
def adamax(gradient: Any, peak: Any, mean: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int) -> Any:
    mean, peak = _average(mean, gradient, beta1), ops.maximum(peak * beta2, abs(gradient)) + 1e-32
    return mean * (rate / (1 - beta1**step)) / peak, peak, mean


@_updater("nadam_updater", 4)
def nadam(gradient: Any, power: Any, mean: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, step: int) -> Any:
    mean, power = _average(mean, gradient, beta1), _average(power, gradient * gradient, beta2)
    return _average(mean, gradient, beta1) * (rate / (1 - beta1**step)) / (ops.sqrt(power) + epsilon), power, mean
