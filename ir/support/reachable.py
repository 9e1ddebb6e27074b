"""What a set of nodes needs, in a graph of any kind and any depth."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Node = TypeVar("Node")


def reachable(roots: Iterable[Node], follow: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(roots)
    pending = list(found)
    while pending:
        for node in follow(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found
