"""The tensor-core templates, at settings that the defaults would not pick for such small cases."""

import pytest

import gradkiln as gk
from gradkiln.backends import settings_space
from gradkiln.backends.cuda import codegen
from gradkiln.backends.cuda.kernels.contraction import TensorContraction
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.ir.state.schema import StateSchema
from gradkiln.train.build.compiler import RUN, Compiler, Entry
from gradkiln.train.build.options import precision_for

from support.kernel_cases.tiled import product
from support.kernels import Half, case, check_forced, compile_forced

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


def merged(b, x, first, second):
    return b.emit("cast", x, dtype="bfloat16") @ b.emit("concat", first, second, axis=1)


def products(wgmma):
    wide, narrow, small = ((128, 256), (128, 128), (128, 32)) if wgmma else ((64, 128), (128, 64), (32, 32))
    for each, tile, stages in [
        (product("NN", "bfloat16", 136, 328, 264), wide, 4 if wgmma else 2),
        (product("NT", "float16", 136, 328, 264), narrow, 3),
        (product("TN", "bfloat16", 136, 328, 72), small, 5 if wgmma else 4),
        (product("TT", "bfloat16", 131, 67, 37), narrow, 2),
        (product("NN", "float16", 130, 264, 200), (128, 96) if wgmma else (32, 256), 3 if wgmma else 2),
        (product("TN", "tf32", 131, 100, 37), small, 3),
        (case("merged", merged, (40, 72), Half("bfloat16", (72, 24)), Half("bfloat16", (72, 48))), narrow, 2),
    ]:
        yield each, TensorContraction(tile, stages, wgmma)


GROUPS = {"mma": lambda: products(False), "wgmma": lambda: products(True)}


@pytest.mark.parametrize("group", GROUPS)
def test_compiles_without_a_gpu(group):
    binaries, codes = compile_forced(GROUPS[group](), spec_for("sm_90" if group == "wgmma" else "sm_80"))
    assert all(code.name.encode() in binaries[code.binary] and code.dynamic_shared_bytes for code in codes)


@pytest.mark.parametrize("group", GROUPS)
def test_matches_the_reference(need_or_emulate, group):
    device = open_device(need_or_emulate("cuda"))
    if device.spec.tensor_cores not in ("wgmma", "wgmma" if group == "wgmma" else "mma"):
        pytest.skip(f"{device.spec.name} lacks these instructions")
    check_forced("cuda", GROUPS[group]())


def test_a_card_that_lacks_an_instruction_gets_the_next_template_down():
    (kernel,) = product("NN", "bfloat16", 2048, 2048, 2048).launch
    defaults = [
        next(iter(settings_space(kernel, spec_for(arch)).values())) for arch in ("sm_90", "sm_89", "sm_75")
    ]
    assert [getattr(each, "instruction", None) for each in defaults] == ["wgmma with TMA", "mma.sync", None]


@pytest.mark.parametrize(
    ("arch", "precision", "matmul", "attention"),
    [
        ("sm_90", "bf16", "wgmma with TMA", "wgmma"),
        ("sm_86", "tf32", "mma.sync", "no template for its type or size"),
        ("sm_75", "fp16", "none on sm_75", "none on sm_75"),
    ],
)
def test_the_report_says_which_instruction_a_card_gets(monkeypatch, arch, precision, matmul, attention):
    g = gk.Graph()
    x, q = g.input("x", [4096, 4096]), g.input("q", [1, 2, 64, 32])
    g.set_outputs([x @ x, g.attention(q, q, q)])
    monkeypatch.setattr(codegen, "compile_launches", lambda *_: ([], []))
    compiler = Compiler(g, spec_for(arch), None, precision_for(g, precision, False, None)[0])
    compiler.plan(Entry(RUN, (0, 1)), StateSchema({}))
    assert f"tensor cores   attention ({attention}) 1, matmul ({matmul}) 1" in str(compiler.report)
    missed = ["only in bf16" in text and "g.attention(q, q, q)" in text for text in compiler.report.missed]
    assert missed == [True] * (precision == "tf32")
