"""The CPU's templates under other instruction sets, thread counts and settings, and its own functions."""

import dataclasses
import platform
import re

import numpy as np
import pytest

from gradkiln.backends import compile_launches
from gradkiln.backends.cpu import codegen, host, objects
from gradkiln.backends.cpu.binary import unpack
from gradkiln.backends.cpu.kernels import attention, contraction, direct, reduction, routines, scatter, thin
from gradkiln.ir.reference import run_kernel
from gradkiln.ir.support.errors import DeviceError

from support.kernel_cases import GROUPS, cases, each_of, one
from support.kernels import case, check, compare, execute, load, pretend


def sample(step, start=0):
    return [each for group in GROUPS for each in cases(group)][start::step]


@pytest.mark.parametrize(("arch", "step"), [("x86-64-v3", 5), ("x86-64", 11)])
def test_older_instruction_sets(need, monkeypatch, arch, step):
    need("cpu")
    if arch not in host.instruction_sets()[1:]:
        pytest.skip(f"{arch} is this processor's best instruction set, or not one of its own")
    pretend(monkeypatch, arch=arch)
    check("cpu", sample(step))


@pytest.mark.skipif(platform.system() != "Linux", reason="it reads ELF headers")
def test_aarch64_code_is_generated():
    spec = dataclasses.replace(host.describe(), arch="aarch64")
    (binary,), _ = compile_launches([each.launch for each in sample(23)], spec)
    assert {(data[:4], data[18]) for data in unpack(binary)} == {(b"\x7fELF", 183)}


@pytest.mark.parametrize(
    ("arch", "register"), [("x86-64-v4", "zmm"), ("x86-64-v3", "ymm"), ("aarch64", r"\.4s")]
)
def test_the_code_uses_whole_vectors_and_no_library(arch, register):
    spec, isa = dataclasses.replace(host.describe(), arch=arch), host.INSTRUCTION_SETS[arch]
    (kernel,) = case("functions", each_of("exp", "log", "tanh", "erf", "sigmoid"), (4096,)).launch
    products = [routines.WRITERS[name](isa) for name in (routines.MULTIPLY, routines.MULTIPLY_PATCHES)]
    for function in (codegen.write_kernel("kernel", kernel, spec).function, *products):
        assembly = objects.llvm_module([function], isa).inspect_source("s")
        assert re.search(rf"(fmadd|fmla).*{register}", assembly)
        assert not re.search(r"\b(exp|log|tanh|erf)f\b", assembly)


def test_results_do_not_depend_on_the_thread_count(need, monkeypatch):
    need("cpu")
    names = ("NT-()-260x516x388", "(257, 300)-over-(0,)", "(300, 257)-over-(1,)", "deep-weights", "many")
    chosen, results = [each for each in sample(1) if each.name in names], []
    assert len(chosen) == len(names)
    for cores in (1, 48):
        pretend(monkeypatch, cores=cores)
        runs = (execute("cpu", each, *loaded) for each, loaded in load("cpu", chosen).items())
        results.append([output.tobytes() for (outputs,) in runs for output in outputs])
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("template", "settings", "groups"),
    [
        (contraction, contraction.Settings(strips=1, columns=20, depth=7), ("matmul", "convolution")),
        (thin, thin.Settings(columns=20, batches=4), ("convolution",)),
        (reduction, reduction.Settings(rows=3, steps=2), ("reduction",)),
        (scatter, scatter.Settings(rows=2, columns=16), ("scatter",)),
        (attention, attention.Settings(owned=16, streamed=16), ("attention",)),
    ],
)
def test_small_blocks(need, monkeypatch, template, settings, groups):
    need("cpu")
    monkeypatch.setattr(template, "default", lambda kernel, spec: settings)
    if template is contraction:
        for other in (thin, direct):
            monkeypatch.setattr(other, "accepts", lambda kernel, spec: False)
    check("cpu", [each for group in groups for each in cases(group)[2::5]])


def test_functions_are_within_three_ulp_over_all_floats(need):
    need("cpu")
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, 60_000, "uint32").view("float32")
    ordinary = [rng.uniform(-size, size, 30_000) for size in (1.1, 5, 110, 2e6)]
    x = np.concatenate(
        [anything[~np.isnan(anything)], *ordinary, np.arange(999) * np.pi / 2], dtype="float32"
    )
    ops = ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos")
    ops += ("expm1", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh")
    every = case("functions", each_of(*ops), x)
    (results,) = execute("cpu", every, *load("cpu", [every])[every])
    for op, got, exact in zip(ops, results, run_kernel(every.launch[0], [x]), strict=True):
        with np.errstate(over="ignore"):
            rounded = exact.astype("float32")
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite], op)
        ulps = abs(got[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
        assert ulps.max() <= 3, f"{op} at {x[finite][ulps.argmax()]}"


def test_millions_of_terms_sum_accurately(need):
    need("cpu")
    long = case("sum", one("sum", axes=(0,)), np.full(5_000_011, 0.1, "float32"), rtol=5e-7, atol=0)
    compare(long, execute("cpu", long, *load("cpu", [long])[long]))


def test_a_head_too_large_for_scratch_memory_is_refused():
    shape = (1, 1, 2, 200_000)
    huge = case("huge", one("attention", scale=1.0, causal=False, window=0), shape, shape, shape)
    with pytest.raises(DeviceError, match="scratch memory"):
        compile_launches([huge.launch], host.describe())
