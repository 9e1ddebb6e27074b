"""The PTX that tensor-core templates use, as inline device functions that their TIR calls by name."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from ...tir.index import Integer
from ...tir.writer import Array, Expr, Writer, extern, integer
from . import attention_ptx

_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "tf32": "tf32"}

_FIXED = {
    "shared_start": """uint shared_start() {
  extern __shared__ uint4 dynamic_shared[];
  return ((uint)__cvta_generic_to_shared(dynamic_shared) + 1023u) & ~1023u;
}""",
    "copy_async": """void copy_async(uint to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}""",
    "copy_cached": """void copy_cached(uint to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}""",
    "copy_half_chunk": """void copy_half_chunk(uint to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" :: "r"(to), "l"(from) : "memory");
}""",
    "commit_copies": """void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }""",
    "store_chunk": """void store_chunk(uint to, uint a, uint b, uint c, uint d) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" :: "r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}""",
    "store_pair": """void store_pair(uint to, float a, float b) {
  asm volatile("st.shared.v2.f32 [%0], {%1,%2};" :: "r"(to), "f"(a), "f"(b) : "memory");
}""",
    "load_quad": """void load_quad(float* q, uint from) {
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
    : "=f"(q[0]), "=f"(q[1]), "=f"(q[2]), "=f"(q[3]) : "r"(from));
}""",
    "fast_exp2": """float fast_exp2(float x) { return exp2_or_zero(x); }""",
    "from_lane": """float from_lane(float x, int flip) { return __shfl_xor_sync(0xffffffffu, x, flip); }""",
    # Only the low four bits of `code` count.
    "level_of_lane": """float level_of_lane(float own, int code) {
  return __shfl_sync(0xffffffffu, own, code, 16);
}""",
    # The byte as the low bits of 2^23, which is quicker than a conversion.
    "int8_level": """float int8_level(int word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte)) - 8388736.0f;
}""",
    "publish_tiles": """void publish_tiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}""",
    "begin_products": """void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }""",
    "commit_products": """void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}""",
    "warp_number": """int warp_number() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }""",
    "sync_warp": """void sync_warp() { __syncwarp(); }""",
    "is_elected": """int is_elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}""",
    "init_barrier": """void init_barrier(uint barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count) : "memory");
}""",
    "publish_barriers": """void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}""",
    "await_phase": """void await_phase(uint barrier, int parity) {
  uint done;
  do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
    "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
  while (!done);
}""",
    "arrive": """void arrive(uint barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}""",
    "expect_bytes": """void expect_bytes(uint barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    :: "r"(barrier), "r"(bytes) : "memory");
}""",
    "prefetch_map": """void prefetch_map(unsigned long long map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(map));
}""",
    "prefetch_line": """void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(from));
}""",
    "store_matrices": """void store_matrices(uint to, uint a, uint b, uint c, uint d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
    :: "r"(to), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}""",
    "release_dependents": """void release_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}""",
    "pin": """void pin(float* x) { asm volatile("" : "+f"(*x) :: "memory"); }""",
}


def _await_copies(pending: str) -> str:
    return f'void NAME() {{ asm volatile("cp.async.wait_group {pending};" ::: "memory"); }}'


def _await_products(pending: str) -> str:
    return f'void NAME() {{ asm volatile("wgmma.wait_group.sync.aligned {pending};" ::: "memory"); }}'


def _pack(dtype: str) -> str:
    return f"""uint NAME(float low, float high) {{
  uint bits;
  asm("cvt.rn.{_PTX_TYPES[dtype]}x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}}"""


def _load_words(count: str) -> str:
    words = range(int(count))
    return f"""void NAME(uint* r, uint from) {{
  asm volatile("ld.shared.v{count}.b32 {{{",".join(f"%{i}" for i in words)}}}, [%{count}];"
    : {", ".join(f'"=r"(r[{i}])' for i in words)} : "r"(from) : "memory");
}}"""


def _load_matrices(order: str) -> str:
    turn = ".trans" if order == "turned" else ""
    return f"""void NAME(uint* r, uint from) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{%0,%1,%2,%3}}, [%4];"
    : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(from));
}}"""


def _mma(dtype: str) -> str:
    type, depth = _PTX_TYPES[dtype], 8 if dtype == "tf32" else 16
    return f"""void NAME(float* c, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {{
  asm("mma.sync.aligned.m16n8k{depth}.row.col.f32.{type}.{type}.f32 "
    "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}"""


def _wgmma(dtype: str, width: str, turned_a: str, turned_b: str) -> str:
    """A descriptor's upper word is constant: 1024 bytes for 8 rows, and the 128-byte swizzle.

    Where `add` is zero, the products replace the sums.
    """
    type, count = _PTX_TYPES[dtype], int(width) // 2
    shape, turns = ("k8", "") if dtype == "tf32" else ("k16", f", {turned_a}, {turned_b}")
    return f"""void NAME(float* c, uint a, uint b, int add = 1) {{
  asm volatile("{{ .reg .pred add; .reg .b64 a, b; setp.ne.s32 add, %{count + 2}, 0;"
    "mov.b64 a, {{%{count}, 0x40000040}}; mov.b64 b, {{%{count + 1}, 0x40000040}};"
    "wgmma.mma_async.sync.aligned.m64n{width}{shape}.f32.{type}.{type} "
    "{{{",".join(f"%{i}" for i in range(count))}}}, a, b, add, 1, 1{turns}; }}"
    : {", ".join(f'"+f"(c[{i}])' for i in range(count))} : "r"(a), "r"(b), "r"(add) : "memory");
}}"""


def _copy_box(rank: str) -> str:
    axes = range(int(rank))
    corner = ", ".join(f"int x{i}" for i in axes)
    return f"""void NAME(uint to, unsigned long long map, uint barrier, {corner}) {{
  asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
    "[%0], [%1, {{{",".join(f"%{3 + i}" for i in axes)}}}], [%2];"
    :: "r"(to), "l"(map), "r"(barrier), {", ".join(f'"r"(x{i})' for i in axes)} : "memory");
}}"""


_FAMILIES = {
    "await_copies": _await_copies,
    "await_products": _await_products,
    "pack": _pack,
    "load_words": _load_words,
    "load_matrices": _load_matrices,
    "mma": _mma,
    "wgmma": _wgmma,
    "copy_box": _copy_box,
}
_FIXED |= attention_ptx.FIXED
_FAMILIES |= attention_ptx.FAMILIES
_PREFIX = "ptx_"


def definitions(source: str) -> str:
    """Of the functions that `source` calls."""
    found = []
    for name in sorted(set(re.findall(rf"\b{_PREFIX}(\w+)\(", source))):
        family, *variant = name.split("__")
        text = _FAMILIES[family](*variant) if variant else _FIXED[name].replace(name, "NAME", 1)  # type: ignore[operator]
        found.append(f"__device__ __forceinline__ {text.replace('NAME', _PREFIX + name)}\n\n")
    return "".join(found)


def _name(function: str, variant: Sequence[object]) -> str:
    return "__".join([_PREFIX + function, *map(str, variant)])


def do(writer: Writer, function: str, *args: Expr, variant: Sequence[object] = ()) -> None:
    writer.emit(tirx.Evaluate(extern("int32", _name(function, variant), *args)))


def get(writer: Writer, dtype: str, function: str, *args: Expr, variant: Sequence[object] = ()) -> Expr:
    return writer.let(extern(dtype, _name(function, variant), *args))


def address(array: Array, position: Integer) -> Expr:
    return tirx.address_of(array[position])


@contextmanager
def one_lane(writer: Writer) -> Iterator[None]:
    with writer.when(tirx.NE(get(writer, "int32", "is_elected"), integer(0))):
        yield


def descriptor_address(shared: Expr) -> Expr:
    """An address in shared memory, as the lower word of a wgmma descriptor holds it."""
    return (shared & integer(0x3FFFF, "uint32")) >> integer(4, "uint32")
