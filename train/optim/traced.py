"""From an Optimizer to what the compiler and the device get: its traced rules, and its vector of numbers."""

import fnmatch
import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...frontend.rule_tracing import HEAD_START, Numbers, RuleGraph, trace_rule
from ...frontend.tensor import Tensor
from ...ir.state.rule_body import HORIZON, NUMBER_FORMS, SHARE, VALUE, Operand, RuleBody
from ...ir.state.update_rule import AVERAGE_SHARE, LEARNING_RATE, ParameterRule, Setting, UpdateRule
from ...ir.support.checks import listed
from ...ir.support.errors import GradkilnError, InputError
from ...ir.types import Shape, TensorType
from . import rules
from .optimizer import Optimizer, parts_of, rates_of
from .own_rules import OwnRule
from .rules import FIRST, PEAK, SECOND, VELOCITY

_DECAY = "weight_decay"
_PLAIN_NUMBERS = "momentum", _DECAY, "epsilon", "lr_decay"
# How every vector starts whose first group is built in. Tuning records know a kernel by where it reads.
_FIRST_SETTINGS = (
    Setting(0, LEARNING_RATE),
    *(Setting(0, Operand(VALUE, name)) for name in _PLAIN_NUMBERS),
    *(Setting(0, Operand(form, name)) for form in (SHARE, HORIZON) for name in ("beta1", "beta2")),
    AVERAGE_SHARE,
)
_WILD = re.compile(r"[*?[]")


class Terms(NamedTuple):
    """All that is compiled in of one group's rule."""

    kind: str
    roles: tuple[str, ...]
    options: tuple[Any, ...]
    decays: bool
    decoupled: bool
    maximize: bool
    counts_ahead: bool
    own: OwnRule | None


def terms_of(part: Optimizer) -> Terms:
    kind, options = part.kind, tuple[Any, ...]()
    kept = {
        FIRST: kind in ("adam", "adamw", "lion", "muon") or part.centered,
        SECOND: kind in ("adam", "adamw", "rmsprop", "adagrad"),
        VELOCITY: kind != "muon" and part.momentum > 0,
        PEAK: part.amsgrad,
    }
    if kind == "sgd":
        options = part.nesterov, part.dampening > 0
    elif kind == "muon":
        options = part.nesterov, part.ns_steps, part.adjust_lr
    elif part.rule:
        options = tuple(name for name, _ in part.numbers)
    roles = tuple(role for role in kept if kept[role])
    decays = _DECAY in options if part.rule else part.weight_decay > 0
    decoupled = part.decoupled or kind in ("adamw", "lion", "muon")
    return Terms(
        kind, roles, options, decays, decoupled, part.maximize, part.head_start is not None, part.rule
    )


def structure_of(optimizer: Optimizer) -> object:
    """Equal for optimizers that differ only in their numbers."""
    return (
        [(terms_of(part), part.no_decay) for part in parts_of(optimizer)],
        [group.patterns for group in optimizer.groups],
        (optimizer.grad_clip is None, optimizer.accumulation > 1, optimizer.reduction),
    )


def numbers_of(part: Optimizer, rate: float) -> dict[str, float]:
    if part.rule:
        found = dict(part.numbers)
    else:
        found = {name: getattr(part, name) for name in (*_PLAIN_NUMBERS, "beta1", "beta2", "dampening")}
        found.update(zip(("ns_a", "ns_b", "ns_c"), part.ns_coefficients, strict=False))
    if part.head_start is not None:
        found[HEAD_START] = part.head_start
    return found | {LEARNING_RATE.name: rate}


def _built_in(
    terms: Terms, g: RuleGraph, weight: Tensor, gradient: Tensor, state: rules.State, numbers: Numbers
) -> rules.Update:
    if terms.maximize:
        gradient = -gradient
    if terms.decays and terms.decoupled:
        weight = weight * (1 - numbers.lr * numbers.weight_decay)
    elif terms.decays:
        gradient = gradient + numbers.weight_decay * weight
    return rules.BY_KIND[terms.kind](g, weight, gradient, state, numbers, *terms.options)


def _body(part: Optimizer, shape: Shape, undecayed: bool) -> RuleBody:
    names = [name for name in numbers_of(part, 0) if name != LEARNING_RATE.name]
    if part.rule:
        assert part.rule.function
        return trace_rule(part.rule.function, shape, part.rule.roles(shape), names, [_DECAY] * undecayed)
    terms = terms_of(part)
    rule = functools.partial(_built_in, terms._replace(decays=False) if undecayed else terms)
    return trace_rule(rule, shape, dict.fromkeys(terms.roles, shape), names)


def _matching(patterns: Iterable[str], names: Collection[str]) -> set[str]:
    """A pattern also matches the name that it equals."""
    found = set()
    for pattern in patterns:
        if pattern in names:
            found.add(pattern)
        if _WILD.search(pattern):
            found.update(name for name in names if fnmatch.fnmatchcase(name, pattern))
    return found


def check_patterns(optimizer: Optimizer, names: Collection[str]) -> None:
    given = [("without_decay", pattern) for part in parts_of(optimizer) for pattern in part.no_decay]
    given += [("with_group", pattern) for group in optimizer.groups for pattern in group.patterns]
    for method, pattern in given:
        if not _matching([pattern], names):
            raise InputError(f"{method}({pattern!r}) matches no parameter; they are {listed(names)}")
    for part in parts_of(optimizer):
        if part.no_decay and all(each.rule and not terms_of(each).decays for each in parts_of(part)):
            raise InputError(f"without_decay needs a number named {_DECAY}, but {part.rule} has none")


def groups_of(optimizer: Optimizer, names: Iterable[str]) -> dict[str, int]:
    found = dict.fromkeys(names, 0)
    for number, group in enumerate(optimizer.groups, 1):
        found |= dict.fromkeys(_matching(group.patterns, found), number)
    return found


def kinds_of(optimizer: Optimizer, names: Iterable[str]) -> list[tuple[str, str]]:
    kinds = [(part.kind, repr(part.rule)) for part in parts_of(optimizer)]
    return [kinds[group] for group in groups_of(optimizer, names).values()]


def own_states(optimizer: Optimizer, rule: UpdateRule) -> dict[str, dict[str, TensorType]]:
    """Of each parameter that has a user's rule. Two such rules may have one name, as lambdas do."""
    parts = parts_of(optimizer)
    return {name: body.state_types for name, (group, body) in rule.parameters.items() if parts[group].rule}


def rule_of(
    optimizer: Optimizer, trained: Mapping[str, TensorType], ema: bool = False, scheduled: bool = False
) -> UpdateRule:
    """Each group's rule is traced once for each shape. That needs no compiler."""
    parts, body_of = parts_of(optimizer), functools.cache(_body)
    undecayed = [_matching((*optimizer.no_decay, *part.no_decay), trained) for part in parts]
    parameters = {}
    for name, group in groups_of(optimizer, trained).items():
        try:
            body = body_of(parts[group], trained[name].shape, name in undecayed[group])
        except GradkilnError as error:
            raise type(error)(f"{error}\n  in the update of {name!r}") from None
        parameters[name] = ParameterRule(group, body)
    settings = [Setting(0, LEARNING_RATE), AVERAGE_SHARE] if optimizer.rule else list(_FIRST_SETTINGS)
    for group, body in dict.fromkeys(parameters.values()):
        read = (operand for operand in body.operands if operand.kind in NUMBER_FORMS)
        settings += (Setting(group, operand) for operand in (LEARNING_RATE, *read))
    return UpdateRule(
        parameters,
        tuple(dict.fromkeys(settings)),
        ema,
        clip=optimizer.grad_clip is not None,
        accumulate=optimizer.accumulation > 1,
        scheduled=scheduled,
        reduction=optimizer.reduction,
        terms={
            "kind": "+".join(part.kind for part in parts),
            "momentum": optimizer.momentum > 0,
            "nesterov": optimizer.nesterov,
            "weight_decay": optimizer.weight_decay > 0,
            "centered": optimizer.centered,
            "undecayed": optimizer.no_decay if optimizer.weight_decay else (),
        },
    )


def settings_of(optimizer: Optimizer, rule: UpdateRule, ema_decay: float | None) -> np.ndarray:
    """The contents of SETTINGS."""
    return settings_from(
        list(map(numbers_of, parts_of(optimizer), rates_of(optimizer))), rule, ema_decay or 0.0
    )


def settings_from(numbers: Sequence[Mapping[str, float]], rule: UpdateRule, ema_decay: float) -> np.ndarray:
    """`numbers` has those of each group."""
    numbers = [{**numbers[0], AVERAGE_SHARE.operand.name: ema_decay}, *numbers[1:]]
    return np.array(
        [_in_form(numbers[group][name], form, name) for group, (form, name) in rule.settings], "<f4"
    )


def put_rates(settings: np.ndarray, optimizer: Optimizer, rule: UpdateRule) -> None:
    """Changes only those of the contents of SETTINGS."""
    rates = rates_of(optimizer)
    for place, (group, (form, name)) in rule.rate_settings:
        settings[place] = _in_form(rates[group], form, name)


def _in_form(number: float, form: str, name: str) -> float:
    if form != HORIZON:
        return 1 - number if form == SHARE else number
    if not 0 <= number < 1:
        raise InputError(f"bias_correction needs {name} to be at least 0 and less than 1, but got {number}")
    return -math.log(max(number, 1e-30))
