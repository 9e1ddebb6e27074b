"""Gives a kernel one binding for each piece of memory, however many of its parameters stand for it.

Metal forbids buffer arguments that alias, and any compiler may assume that they do not. Yet an update writes
its own operand, kernels in one launch share inputs, and a template may see an operand both as elements and
as quads. The WGSL is rewritten as it is loaded, since only then is it known which operands are the same.
"""

import re
from collections.abc import Hashable, Sequence

_DECLARATION = re.compile(
    r"@group\(0\) @binding\((\d+)\) var<storage, read_write> (\w+) ?: array<([\w<>]+)>;\n"
)
_BRACKET = re.compile(r"[\[\]]")

# By the element types of a parameter and of the buffer that it is merged into: how element `i` of the
# parameter is read from the buffer, and how `x` is stored there.
_ACCESSES = {
    ("f32", "vec4<f32>"): ("{0}[i >> 2u][i & 3]", ""),
    ("vec4<f32>", "f32"): (
        "vec4({0}[4 * i], {0}[4 * i + 1], {0}[4 * i + 2], {0}[4 * i + 3])",
        "{0}[4 * i] = x.x; {0}[4 * i + 1] = x.y; {0}[4 * i + 2] = x.z; {0}[4 * i + 3] = x.w;",
    ),
    ("u32", "atomic<u32>"): ("atomicLoad(&{0}[i])", "atomicStore(&{0}[i], x);"),
}


def bindings_of(memories: Sequence[Hashable]) -> tuple[int, ...]:
    """Each parameter's binding. Those with equal memory share one, and they are numbered as they come."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(each, len(numbers)) for each in memories)


def merge_aliases(source: str, bindings: Sequence[int]) -> str:
    """The kernel with its parameter number n at `bindings[n]`."""
    groups: dict[int, dict[str, str]] = {}
    declared = {int(n): (name, type) for n, name, type in _DECLARATION.findall(source)}
    for n, binding in enumerate(bindings):
        if n in declared:
            groups.setdefault(binding, {}).update([declared[n]])
    source, head = _DECLARATION.sub("", source), ""
    for binding, types in groups.items():
        kept = _most_general(types, source)
        head += f"@group(0) @binding({binding}) var<storage, read_write> {kept} : array<{types[kept]}>;\n"
        for name, type in types.items():
            if type != types[kept]:
                source = _through_functions(source, name, type, kept, types[kept])
            elif name != kept:
                source = re.sub(rf"\b{name}\[", f"{kept}[", source)
    return head + source


def _store(name: str) -> re.Pattern[str]:
    return re.compile(rf"^( *){name}\[(.*)\] = (.*);$", re.MULTILINE)


def _most_general(types: dict[str, str], source: str) -> str:
    """Quads are faster, but storing one lane of a quad may store the others too, which other threads own."""
    order = ["atomic<u32>", "vec4<f32>"]
    if "vec4<f32>" in types.values() and any(
        t == "f32" and _store(n).search(source) for n, t in types.items()
    ):
        order = ["f32"]
    return next((name for type in order for name in types if types[name] == type), next(iter(types)))


def _through_functions(source: str, name: str, type: str, kept: str, kept_type: str) -> str:
    """Types that cannot be merged leave the name undeclared, and the kernel is refused."""
    if (type, kept_type) not in _ACCESSES:
        return source
    load, store = (text.format(kept) for text in _ACCESSES[type, kept_type])
    source, stores = _store(name).subn(rf"\1store_{name}(\2, \3);", source)
    characters = list(source)
    for found in re.finditer(rf"\b{name}\[", source):
        characters[found.start()] = f"load_{name[0]}"
        characters[found.end() - 1], characters[_closing(source, found.end())] = "(", ")"
    functions = [f"fn load_{name}(i: i32) -> {type} {{ return {load}; }}"]
    functions += [f"fn store_{name}(i: i32, x: {type}) {{ {store} }}"] if stores else []
    return "\n".join(["".join(characters), *functions, ""])


def _closing(source: str, start: int) -> int:
    """Where the bracket that opens before `start` closes, or the last character if it never does."""
    depth = 1
    for bracket in _BRACKET.finditer(source, start):
        depth += 1 if bracket[0] == "[" else -1
        if not depth:
            return bracket.start()
    return len(source) - 1
