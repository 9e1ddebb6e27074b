"""The numbers of the cooperative-matrix templates in AMD's and Intel's shapes, on an adapter without them.

Plain GLSL plays the matrices and the subgroups. python -m pytest tests/long/matrix_shapes.py
"""

import dataclasses
import re

import pytest

from gradkiln.backends.vulkan import codegen

from support.kernel_cases.matrices import CARDS, GROUPS, offered
from support.kernels import compare, compile_forced, execute

# A thread's sums must fit one vector. That leaves out the shape that NVIDIA's cards run themselves.
PLAYABLE = [card for card in CARDS if card.matrices[0].m * card.matrices[0].n <= 4 * card.subgroup_size]
SWAPPED_BYTES = 1024

# A thread holds a run of one row of the sums, that row of the left operand, and those columns of the right.
PLAYERS = """
const int RUN = {m} * {n} / {lanes};
#define Accumulator vec{run}
#define ROW (int(gl_LocalInvocationID.x) % {lanes} * RUN / {n})
#define COLUMN (int(gl_LocalInvocationID.x) % {lanes} * RUN % {n})
#define ROLLED(i, count) [[dont_unroll]] for (int i = 0; i < count * int(gl_NumWorkGroups.y); i++)
#define ALONG (turned != 0 ? row : column)
#define CELL(each) {cells}[first + (turned != 0 ? column : row) * pitch + ALONG / each]
#define PLACE int first, int pitch, int turned
struct A {{ float at[{k}]; }};
struct B {{ Accumulator at[{k}]; }};
shared float swapped[256];
float half_at(PLACE, int row, int column) {{
  uint bits = CELL(8)[ALONG % 8 / 2] >> (ALONG % 2 * 16) & 0xFFFFu;
  return {widened};
}}
void load(out A a, PLACE) {{ ROLLED(k, {k}) a.at[k] = half_at(first, pitch, turned, ROW, k); }}
void load(out B b, PLACE) {{
  ROLLED(k, {k}) for (int i = 0; i < RUN; i++) b.at[k][i] = half_at(first, pitch, turned, k, COLUMN + i);
}}
void load(out Accumulator sums, PLACE) {{
  for (int i = 0, row = ROW, column = COLUMN; i < RUN; i++, column++)
    sums[i] = uintBitsToFloat(CELL(4)[ALONG % 4]);
}}
void store(Accumulator sums, PLACE) {{
  for (int i = 0, row = ROW, column = COLUMN; i < RUN; i++, column++)
    CELL(4)[ALONG % 4] = floatBitsToUint(sums[i]);
}}
Accumulator multiply(A a, B b, Accumulator sums) {{
  ROLLED(k, {k}) sums += a.at[k] * b.at[k];
  return sums;
}}
float swap(float x, uint mask) {{
  barrier();
  swapped[gl_LocalInvocationID.x] = x;
  barrier();
  return swapped[gl_LocalInvocationID.x ^ mask];
}}
"""
WIDENED = {"float16": "unpackHalf2x16(bits).x", "bfloat16": "uintBitsToFloat(bits << 16)"}
RULES = {
    r"(?s)#pragma use_vulkan_memory_model.*?\}": "",
    r"#extension \w+(matrix|float16|shuffle|semantics) : require": "",
    r"coopmat<.*?gl_MatrixUse(\w+)>": r"\1",
    r"coopMatLoad\((.*?), shared\w+,": r"load(\1,",
    r"coopMatStore\((.*?), shared\w+,": r"store(\1,",
    r"coopMatMulAdd": "multiply",
    r"subgroupShuffleXor": "swap",
    r"subgroup_barrier": "barrier",
    r"gl_SubgroupID \* \w+ \+ gl_SubgroupInvocationID": "gl_LocalInvocationID.x",
}


def played(source, shape, lanes):
    cells = re.search(r"coopMatLoad\(.*?, (shared\w+),", source)[1]
    for pattern, replacement in RULES.items():
        source = re.sub(pattern, replacement, source)
    facts = {"lanes": lanes, "run": shape.m * shape.n // lanes, "widened": WIDENED[shape.dtype]}
    players = PLAYERS.format(**shape._asdict(), **facts, cells=cells)
    return source.replace("layout(local_size_x", f"{players}layout(local_size_x")


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("card", PLAYABLE, ids=lambda card: card.name)
def test_matches_the_reference(spirv, monkeypatch, card, group):
    """Each case runs with its default, and the cases share out the other settings."""
    if spirv.spec.max_iterations:
        pytest.skip(f"{spirv.spec.name} ends long loops early")
    shape, source = card.matrices[GROUPS.index(group) % len(card.matrices)], codegen._source
    monkeypatch.setattr(codegen, "_source", lambda *given: played(source(*given), shape, card.subgroup_size))
    card = dataclasses.replace(card, shared_bytes=spirv.spec.shared_bytes - SWAPPED_BYTES)
    for number, each in enumerate(group(shape.dtype), 1):
        found = offered(each, card)
        for settings in dict.fromkeys([found[0], found[-number % len(found)]]):
            here = dataclasses.replace(card, arch=spirv.spec.arch)
            binaries, codes = compile_forced([(each, settings)], here)
            compare(each, execute("vulkan", each, *spirv.load(binaries, codes), *codes))
