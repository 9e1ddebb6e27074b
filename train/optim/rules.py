"""The built-in optimizers, as the rules that `Optimizer.from_rule` takes. Further arguments choose terms."""

import math
from collections.abc import Callable

from ...frontend.rule_tracing import Numbers, RuleGraph, once
from ...frontend.tensor import Tensor
from ...ir.support.errors import InputError
from ...ir.types import show

State = dict[str, Tensor]
Update = tuple[Tensor, State]

FIRST, SECOND, PEAK, VELOCITY = "first_moment", "second_moment", "peak_second_moment", "velocity"

# Muon's factor on the rate, from a matrix's rows and columns.
RATE_ADJUSTMENTS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "transposed": lambda rows, columns: math.sqrt(max(1, columns / rows)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _approach(mean: Tensor, target: Tensor, share: Tensor) -> Tensor:
    return mean + share * (target - mean)


def _mean_square(mean: Tensor, gradient: Tensor, numbers: Numbers) -> Tensor:
    """Not by _approach, which would turn a square that has overflowed into NaN."""
    share = numbers.one_minus("beta2")
    return (1 - share) * mean + share * gradient * gradient


def sgd(
    g: RuleGraph,
    weight: Tensor,
    gradient: Tensor,
    state: State,
    numbers: Numbers,
    nesterov: bool,
    damped: bool,
) -> Update:
    if VELOCITY in state:
        added = (
            g.where(numbers.step > 1, numbers.one_minus("dampening"), 1.0) * gradient if damped else gradient
        )
        velocity = state[VELOCITY] = numbers.momentum * state[VELOCITY] + added
        gradient = gradient + numbers.momentum * velocity if nesterov else velocity
    return weight - numbers.lr * gradient, state


def adam(g: RuleGraph, weight: Tensor, gradient: Tensor, state: State, numbers: Numbers) -> Update:
    first, second = numbers.bias_correction("beta1"), numbers.bias_correction("beta2")
    step_size = once(numbers, "step_size", numbers.group_lr / first)
    correction = once(numbers, "correction", g.rsqrt(second))
    power = state[SECOND] = _mean_square(state[SECOND], gradient, numbers)
    mean = state[FIRST] = _approach(state[FIRST], gradient, numbers.one_minus("beta1"))
    if PEAK in state:
        power = state[PEAK] = g.maximum(state[PEAK], power)
    direction = mean / (g.sqrt(power) * correction + numbers.epsilon)
    return weight - step_size * numbers.lr_multiplier * direction, state


def rmsprop(g: RuleGraph, weight: Tensor, gradient: Tensor, state: State, numbers: Numbers) -> Update:
    power = state[SECOND] = _mean_square(state[SECOND], gradient, numbers)
    if FIRST in state:
        mean = state[FIRST] = _approach(state[FIRST], gradient, numbers.one_minus("beta2"))
        power = power - mean * mean
    return sgd(g, weight, gradient / (g.sqrt(power) + numbers.epsilon), state, numbers, False, False)


def adagrad(g: RuleGraph, weight: Tensor, gradient: Tensor, state: State, numbers: Numbers) -> Update:
    step_size = once(numbers, "step_size", numbers.group_lr / (1 + (numbers.step - 1) * numbers.lr_decay))
    power = state[SECOND] + gradient * gradient
    direction = gradient / (g.sqrt(power) + numbers.epsilon)
    return weight - step_size * numbers.lr_multiplier * direction, {SECOND: power}


def lion(g: RuleGraph, weight: Tensor, gradient: Tensor, state: State, numbers: Numbers) -> Update:
    direction = g.sign(_approach(state[FIRST], gradient, numbers.one_minus("beta1")))
    mean = _approach(state[FIRST], gradient, numbers.one_minus("beta2"))
    return weight - numbers.lr * direction, {FIRST: mean}


def muon(
    g: RuleGraph,
    weight: Tensor,
    gradient: Tensor,
    state: State,
    numbers: Numbers,
    nesterov: bool,
    steps: int,
    adjust_lr: str,
) -> Update:
    if len(weight.shape) != 2:
        raise InputError(
            f"Muon updates only matrices, but got {show(weight.shape)}: choose them with with_group"
        )
    mean = _approach(state[FIRST], gradient, numbers.one_minus("momentum"))
    direction = _approach(mean, gradient, numbers.one_minus("momentum")) if nesterov else mean
    rate = numbers.lr * RATE_ADJUSTMENTS[adjust_lr](*weight.shape)
    return weight - rate * _orthogonalised(g, direction, numbers, steps), {FIRST: mean}


def _orthogonalised(g: RuleGraph, x: Tensor, numbers: Numbers, steps: int) -> Tensor:
    """Newton-Schulz iterations with the smaller of the two Gram matrices, rounded where PyTorch rounds."""
    rows, columns = map(int, x.shape)
    x = g.round_bf16(x)
    x = g.round_bf16(x / g.maximum(g.round_bf16(g.sqrt(g.sum(x * x))), numbers.epsilon))
    for _ in range(steps):
        gram = g.round_bf16(g.matmul_at(x, x) if rows > columns else g.matmul_bt(x, x))
        factor = g.round_bf16(numbers.ns_b * gram + numbers.ns_c * (gram @ gram))
        x = g.round_bf16(numbers.ns_a * x + (x @ factor if rows > columns else factor @ x))
    return x


BY_KIND: dict[str, Callable[..., Update]] = {
    rule.__name__: rule for rule in (sgd, adam, rmsprop, adagrad, lion, muon)
} | {"adamw": adam}
