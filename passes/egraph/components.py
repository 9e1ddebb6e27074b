"""Which nodes of a directed graph lie on cycles together. SciPy's routine takes far longer to import."""

from collections.abc import Sequence


def strong_components(edges: Sequence[Sequence[int]]) -> list[int]:
    """For each node, a number that it shares with those that it both reaches and is reached by (Tarjan)."""
    component, lowest = [-1] * len(edges), [-1] * len(edges)
    open_nodes: list[int] = []
    for root in range(len(edges)):
        if lowest[root] >= 0:
            continue
        path, lowest[root] = [(root, 0, iter(edges[root]))], 0
        open_nodes.append(root)
        while path:
            node, place, rest = path[-1]
            for other in rest:
                if lowest[other] < 0:
                    lowest[other] = len(open_nodes)
                    path.append((other, len(open_nodes), iter(edges[other])))
                    open_nodes.append(other)
                    break
                if component[other] < 0:
                    lowest[node] = min(lowest[node], lowest[other])
            else:
                path.pop()
                if lowest[node] < place:
                    lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
                else:
                    while len(open_nodes) > place:
                        component[open_nodes.pop()] = node
    return component
