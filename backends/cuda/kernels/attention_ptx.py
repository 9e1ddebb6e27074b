"""The PTX that only attention uses. `instructions` makes device functions of it."""

from collections.abc import Callable

_TYPES = {"bfloat16": "bf16", "float16": "f16"}

FIXED = {
    "count_up": """uint count_up(uint counter, uint last) {
  uint before;
  asm volatile("atom.shared.inc.u32 %0, [%1], %2;" : "=r"(before) : "r"(counter), "r"(last) : "memory");
  return before;
}""",
    "fast_reciprocal": """float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}""",
    "store_single": """void store_single(uint to, float x) {
  asm volatile("st.shared.f32 [%0], %1;" :: "r"(to), "f"(x) : "memory");
}""",
}


def _settle(dtype: str, count: str) -> str:
    """Keeps the compiler from moving any use of these registers across this point."""
    type, code = ("float", "f") if dtype == "float32" else ("uint", "r")
    registers = ", ".join(f'"+{code}"(x[{i}])' for i in range(int(count)))
    return f'void NAME({type}* x) {{ asm volatile("" : {registers} :: "memory"); }}'


def _group_product(dtype: str, width: str, how: str) -> str:
    """wgmma, with descriptors as in `instructions`.

    "first" and "next" are steps of a product of two tiles' rows, of which the first replaces the sums.
    "weighted" adds the rows of a tile, with a left operand from registers.
    """
    type, count = _TYPES[dtype], int(width) // 2
    sums = ", ".join(f'"{"=" if how == "first" else "+"}f"(c[{i}])' for i in range(count))
    if how == "weighted":
        names, left = ["b", "a0", "a1", "a2", "a3"], ""
        rest = f"{{{','.join(f'%{count + i}' for i in range(1, 5))}}}, b, 1, 1, 1, 1"
    else:
        names, left = ["b", "a"], f"mov.b64 a, {{%{count + 1}, 0x40000040}};"
        rest = f"a, b, {int(how == 'next')}, 1, 1, 0, 0"
    return f"""void NAME(float* c, {", ".join(f"uint {name}" for name in names)}) {{
  asm volatile("{{ .reg .b64 a, b; mov.b64 b, {{%{count}, 0x40000040}}; {left}"
    "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{type}.{type} "
    "{{{",".join(f"%{i}" for i in range(count))}}}, {rest}; }}"
    : {sums} : {", ".join(f'"r"({name})' for name in names)} : "memory");
}}"""


FAMILIES: dict[str, Callable[..., str]] = {"settle": _settle, "group_product": _group_product}
