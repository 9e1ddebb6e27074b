import pytest

from gradkiln.backends import compile_launches, settings_space
from gradkiln.backends.cuda.kernels import matrix_vector
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.backends.devices import open_device
from gradkiln.backends.templates import template_for

from support.kernels import Case, Half, case, check_forced, compare, execute, part

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


def total(b, x, op="sum"):
    return b.emit(op, x, axes=(len(x.shape) - 1,))


def product(b, w, x, bias):
    return total(b, b.emit("cast", w, dtype="float32") * x) + bias


def gated(b, gate, up, x):
    normal = x * b.emit("rsqrt", total(b, b.broadcast_to(x * x, gate.shape)))
    return b.emit("sigmoid", total(b, gate * normal)) * total(b, up * normal)


def weighted(b, v, scores):
    shape = (*scores.shape[:2], *v.shape[2:])
    powers = b.emit("exp", scores - total(b, b.broadcast_to(scores, shape), "max"))
    return total(b, powers / total(b, powers) * v)


def halves(rows, length):
    return part(product, Half("bfloat16", (rows, length)), (1, length), (rows, 1))


def cases():
    return [
        Case("short rows", [halves(77, 36)]),
        Case("rows of several trips", [halves(9, 11_004)]),
        case("a norm and two products", gated, (131, 580), (131, 580), (1, 580)),
        case("a softmax", weighted, (2, 1, 9, 300), (2, 3, 1, 300)),
        Case("joined", [halves(21, 1540), part(lambda b, x: x + 1.0, (3000,)), halves(50, 132)]),
    ]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_it_compiles_without_a_gpu(arch):
    spec, launches = spec_for(arch), [each.launch for each in cases()][2:]
    assert all(template_for(each.launch[0], spec) is matrix_vector for each in cases())
    binaries, codes = compile_launches(launches, spec)
    assert all(code.name.encode() in binaries[code.binary] for code in codes)


def test_other_reductions_keep_their_template():
    for build, shapes in [
        (lambda b, x, y: total(b, x * y), [(64, 64), (64, 64)]),
        (lambda b, x, y: total(b, x * y), [(64, 66), (66,)]),
        (lambda b, x, y: x / total(b, x * y), [(64, 64), (64,)]),
        (lambda b, x, y: b.emit("sum", x * y, axes=(0,)), [(64, 64), (64, 1)]),
    ]:
        assert template_for(part(build, *shapes).kernel, spec_for("sm_90")) is not matrix_vector


def test_rows_that_alternate_in_short_runs_are_summed_apart(need_or_emulate):
    def build(b, x, y):
        return b.emit("sum", x * y, axes=(0, 2))

    check_forced(need_or_emulate("cuda"), [(case("alternating", build, (9, 12, 12), (9, 1, 12)), None)])


def test_every_setting_is_right(need_or_emulate):
    device = open_device(need_or_emulate("cuda"))
    for each in cases():
        spaces = {kernel.key: list(settings_space(kernel, device.spec)) for kernel in each.launch}
        for number in range(len(spaces[each.launch[0].key])):
            chosen = {key: space[number % len(space)] for key, space in spaces.items()}
            binaries, codes = compile_launches([each.launch], device.spec, chosen)
            compare(each, execute("cuda", each, *device.load(binaries, codes), *codes))


def test_rows_share_what_they_have_in_common(need_or_emulate):
    softmax = case("a softmax", weighted, (2, 1, 12, 300), (2, 3, 1, 300))
    norm = case("a norm", gated, (22, 580), (22, 580), (1, 580))
    forced = (
        (softmax, (64, 4, 2, 4)),
        (softmax, (16, 4, 2, 2)),
        (norm, (32, 4, 5, 2)),
        (softmax, (128, 4, 1, 4)),
    )
    check_forced(need_or_emulate("cuda"), [(each, matrix_vector.MatrixVector(*own)) for each, own in forced])
