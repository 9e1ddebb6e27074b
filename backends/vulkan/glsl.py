"""From the CUDA C that TVM prints to GLSL. They differ little, and what is not known here is an error."""

import re
from typing import Any, NamedTuple

import tvm

from ...ir.support.errors import CompileError
from ..shaders.scalar import PREFIX
from ..tir.scalar import float_bits

_HEAD = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\(\d+\) )?\w+\((.*)\) \{\n')
_PARAMETER = re.compile(r"(\w+)\* (operand\d+)")
_SHARED = re.compile(r" *__shared__ (.*;)\n")
# A matrix is an element of a float array in TIR. The array's name starts with its true type.
_MATRIX_ARRAY = re.compile(r"float ((matrix_\w+?_\d+x\d+)_\w+\[)")
_MATRIX_TYPE = re.compile(r"\bmatrix_(b?float16|float32)_(A|B|Accumulator)_(\d+)x(\d+)\b")
_SCALARS = {"float16": "float16_t", "bfloat16": "bfloat16_t", "float32": "float"}


def _by_bits(found: re.Match[str]) -> str:
    return f"uintBitsToFloat({float_bits(float.fromhex(found[1]))}u)"


_RULES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(0x[0-9a-f.]+p[+-]\d+)f/\*.*?\*/", _by_bits),
        (r"alignas\(\d+\) ", ""),
        (r"\(uint\)(\d+)\b", r"\1u"),
        (r"\(bool\)0\b", "false"),
        (r"\(bool\)1\b", "true"),
        (r"\(\(int\)(thread|block)Idx\.x\)", r"\1"),
        (r"\(\((int|uint|ushort|float|bool)\)", r"\1("),
        (r"#pragma unroll 1\n *", "[[dont_unroll]] "),
        (r"#pragma unroll\n *", "[[unroll]] "),
    )
]
_RENAMED = {
    "ushort": "uint16_t",
    "__syncthreads": "barrier",
    **{
        f"{maker}{scalar}{lanes}": f"{letter}vec{lanes}"
        for maker in ("", "make_")
        for scalar, letter in (("float", ""), ("uint", "u"), ("int", "i"))
        for lanes in (2, 4)
    },
}
_KEPT = {
    *(
        "if",
        "else",
        "for",
        "return",
        "unroll",
        "dont_unroll",
        "true",
        "false",
        "int",
        "uint",
        "float",
        "bool",
    ),
    *(
        "x",
        "y",
        "z",
        "w",
        "thread",
        "block",
        "min",
        "max",
        "mix",
        "abs",
        "sqrt",
        "exp2",
        "fma",
        "floor",
        "fract",
    ),
    *("round", "roundEven", "floatBitsToUint", "floatBitsToInt", "uintBitsToFloat", "intBitsToFloat"),
    *("coopMatLoad", "coopMatStore", "coopMatMulAdd", "subgroupShuffleXor", "subgroup_barrier"),
}
_OURS = re.compile(
    rf"\d+u?|(x|trip|operand)\d+|(local|shared)\d+_ptr|condval(_\d+)?|GIVEN_\w|({PREFIX}|matrix_)\w+"
)
_WORD = re.compile(r"\w+")
# No type in a cast, and no pointer, may be left.
_ALIEN = re.compile(r"\((u?int|float|bool|u?vec\d|uint16_t) ?\*?\)|[(,] ?[&*]\w|[\"'#]")


class Translation(NamedTuple):
    """`buffers` has each parameter's element type and name, and `shared` declares the shared memory."""

    buffers: list[tuple[str, str]]
    shared: list[str]
    body: str


def _unknown(what: str) -> CompileError:
    return CompileError(f"TVM {tvm.__version__} printed {what!r}, which gradkiln cannot say in GLSL")


def _word(found: re.Match[str]) -> str:
    word = found[0]
    if word in _KEPT or _OURS.fullmatch(word):
        return word
    if word not in _RENAMED:
        raise _unknown(word)
    return _RENAMED[word]


def _matrix_type(found: re.Match[str]) -> str:
    dtype, use, rows, columns = found.groups()
    return f"coopmat<{_SCALARS[dtype]}, gl_ScopeSubgroup, {rows}, {columns}, gl_MatrixUse{use}>"


def translate(source: str) -> Translation:
    """The body has its last brace, and reads the integers `thread` and `block`."""
    if not (head := _HEAD.match(source)):
        raise _unknown(source.partition("\n")[0])
    buffers = []
    for parameter in head[1].split(", ") if head[1] else ():
        if not (found := _PARAMETER.fullmatch(parameter)):
            raise _unknown(parameter)
        buffers.append((_WORD.sub(_word, found[1]), found[2]))
    body = source[head.end() :].rstrip()
    for pattern, replacement in _RULES:
        body = pattern.sub(replacement, body)
    shared = [_WORD.sub(_word, declaration) for declaration in _SHARED.findall(body)]
    body = _WORD.sub(_word, _SHARED.sub("", body))
    if alien := _ALIEN.search(body):
        raise _unknown(alien[0])
    return Translation(buffers, shared, _MATRIX_TYPE.sub(_matrix_type, _MATRIX_ARRAY.sub(r"\2 \1", body)))
