"""Writes an IRModule of kernel calls from groups of values."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from ...ir.kernel import Kernel
from ...ir.ops import Kind
from ...ir.program import Builder, IRModule, Program, Value, kernel_of


class Group(NamedTuple):
    """What one kernel computes. It loads every other operand, generators aside.

    `stores` gives, for each value of the program that it puts in memory, the member of `body` that holds it.
    """

    body: Collection[Value]
    stores: Mapping[Value, Value]


def arrange(group: Group) -> tuple[list[Value], list[Value]]:
    """The inputs and the body in an order that depends only on their structure, so equal kernels match."""
    inputs: list[Value] = []
    body: list[Value] = []
    seen: set[Value] = set()
    stack = [(value, False) for value in reversed(list(group.stores.values()))]
    while stack:
        value, ready = stack.pop()
        if ready:
            body.append(value)
        elif value not in seen:
            seen.add(value)
            if value in group.body or value.kind is Kind.GENERATOR:
                stack.append((value, True))
                stack.extend((arg, False) for arg in reversed(value.args))
            else:
                inputs.append(value)
    return inputs, body


def emit(program: Program, groups: Iterable[Group]) -> IRModule:
    """`groups` must come after those whose outputs they load."""
    b = Builder()
    memory = {value: b.copy(value, {}) for value in program.values if value.kind is Kind.LEAF}
    kernels: dict[Hashable, Kernel] = {}
    for group in groups:
        inputs, body = arrange(group)
        outputs = list(group.stores.values())
        # Far quicker than a Kernel's digest.
        place = {value: n for n, value in enumerate([*inputs, *body])}.__getitem__
        nodes = [(x.op, x.spelling, *map(place, x.args)) for x in body]
        key = *[x.type for x in inputs], *nodes, tuple(map(place, outputs))
        if (kernel := kernels.get(key)) is None:
            kernel = kernels[key] = kernel_of(inputs, body, outputs)
            kernel.verify()
        origins = dict.fromkeys(value.origin for value in body if value.origin)
        stored = b.call(kernel, [memory[value] for value in inputs], origins)
        memory.update(zip(group.stores, stored, strict=True))
    return b.finish({slot: memory[value] for slot, value in program.results.items()})
