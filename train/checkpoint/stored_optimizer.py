"""An Optimizer in a checkpoint's header. A user's rule is code, so only its name and numbers are stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ...ir.support.checks import real_number
from ...ir.support.errors import DataError
from ..optim.optimizer import Group, Optimizer, parts_of
from ..optim.own_rules import OwnRule, checked_numbers


def as_fields(optimizer: Optimizer) -> dict[str, Any]:
    """Those that differ from their defaults."""
    given = ((field, getattr(optimizer, field.name)) for field in dataclasses.fields(optimizer))
    fields = {field.name: value for field, value in given if value != field.default}
    if optimizer.rule:
        fields["rule"] = optimizer.rule.name
    if optimizer.groups:
        fields["groups"] = [(patterns, as_fields(own), beside) for patterns, own, beside in optimizer.groups]
    return fields


def from_fields(stored: Mapping[str, Any]) -> Optimizer:
    fields = {**stored, "numbers": checked_numbers(dict(stored.get("numbers", ()))), "groups": ()}
    if "rule" in stored:
        fields["rule"] = OwnRule(str(stored["rule"]))
    optimizer, groups = Optimizer(**fields), list[Group]()
    for patterns, own, beside in stored.get("groups", ()):
        group = optimizer.with_group(from_fields(own), *patterns).groups[0]
        groups.append(group._replace(beside=real_number(beside, "a group's rate")))
    return dataclasses.replace(optimizer, groups=tuple(groups))


def has_functions(stored: Optimizer, current: Optimizer | None) -> bool:
    """Whether each user's rule of the stored optimizer has one in its place now, with the same numbers."""
    now = dict(enumerate(parts_of(current))) if current else {}
    return all(
        n in now and now[n].rule and dict(now[n].numbers).keys() == dict(part.numbers).keys()
        for n, part in enumerate(parts_of(stored))
        if part.rule and not part.rule.function
    )


def with_functions(stored: Optimizer, current: Optimizer | None, source: str) -> Optimizer:
    """The stored optimizer, with the code of the current one's rules."""
    if not has_functions(stored, current):
        raise DataError(
            f"{source} holds the state of a rule, but not its code: set that optimizer first\n"
            f"  it was trained by {stored!r}\n  the optimizer is now {current!r}"
        )
    now = parts_of(current or stored)
    first, *others = (
        dataclasses.replace(part, rule=now[n].rule) if part.rule and not part.rule.function else part
        for n, part in enumerate(parts_of(stored))
    )
    groups = (group._replace(optimizer=own) for group, own in zip(stored.groups, others, strict=True))
    return dataclasses.replace(first, groups=tuple(groups))
