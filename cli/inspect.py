"""Show what the compiler makes of a model: its report, IR, kernels, memory plan or a picture."""

import argparse
import dataclasses
import re
from collections import Counter
from pathlib import Path

from ..backends.table import back_end_of
from ..ir.plan import ExecutionPlan
from ..ir.support.errors import InputError
from ..ir.support.files import as_path, file_errors, replacing
from ..ir.support.origins import printable
from ..tools.inspect import picture
from ..tools.inspect.stages import Inspector, lifetimes
from ..train.build.sessions import build_engine
from . import text
from .model import add_model_arguments, add_tuning_argument, model_of

EXAMPLES = """\
gradkiln inspect mnist
gradkiln inspect model.py:build --ir rewrite
gradkiln inspect model.py:build --dispatches --json
gradkiln inspect mnist --device vulkan --source 0
gradkiln inspect chargpt --picture step.svg --only 0-12"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_tuning_argument(parser)
    view = parser.add_argument_group("what to show").add_mutually_exclusive_group()
    view.add_argument("--report", action="store_true", help="the optimisation report (the default)")
    view.add_argument("--ir", metavar="PASS", help="the IR after lowering or a pass: autodiff, fuse, ...")
    view.add_argument("--dispatches", action="store_true", help="the dispatches in order, with their numbers")
    view.add_argument(
        "--source", type=int, metavar="N", help="the code of dispatch N: CUDA C, GLSL, WGSL or LLVM IR"
    )
    view.add_argument("--memory", action="store_true", help="the memory plan")
    view.add_argument(
        "--picture",
        metavar="FILE",
        help="the graph with its fusion groups: .dot, or .svg, .png or .pdf by Graphviz",
    )
    parser.add_argument("--only", metavar="A-B", help="draw only dispatches A to B")
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_picture_options(arguments)
    model = model_of(arguments)
    step = Inspector(build_engine(model.graph, model.keywords, model.training), model.sizes)
    if arguments.ir is not None:
        _show_ir(step, arguments.ir, arguments.json)
    elif arguments.source is not None:
        _show_source(step, arguments.source, arguments.json)
    elif arguments.picture is not None:
        _draw(step, as_path(arguments.picture), arguments.only, arguments.json)
    elif arguments.dispatches:
        _show_dispatches(step.plan(), arguments.json)
    elif arguments.memory:
        _show_memory(step.plan(), arguments.json)
    else:
        step.plan()
        if arguments.json:
            text.print_json(report=dataclasses.asdict(step.compiler.report))
        else:
            print(step.compiler.report)


def _check_picture_options(arguments: argparse.Namespace) -> None:
    """Before the model is compiled, which may take a while."""
    if arguments.only is not None:
        if arguments.picture is None:
            raise InputError("--only goes with --picture")
        _bounds(arguments.only)
    if arguments.picture is not None and _format(Path(arguments.picture)) != "dot":
        picture.dot_program()


def _bounds(only: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", only)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise InputError(f"--only takes a dispatch's number or a range such as 0-12, but got {only!r}")
    return int(found[1]), int(found[2] or found[1])


def _format(path: Path) -> str:
    format = path.suffix[1:].lower()
    if format not in picture.FORMATS:
        raise InputError(f"a picture's name ends in .{', .'.join(picture.FORMATS)}, but got {str(path)!r}")
    return format


def _check_number(number: int, count: int) -> None:
    if not 0 <= number < count:
        raise InputError(f"there is no dispatch {number}: the step has {count}, numbered from 0")


def _show_ir(step: Inspector, stage: str, as_json: bool) -> None:
    module = step.module_after(stage)
    from ..ir.printer import format_program
    from ..ir.program import read

    listing = format_program(read(module))
    if as_json:
        text.print_json(after=stage, ir=listing)
    else:
        print(*map(printable, listing.rstrip().split("\n")), sep="\n")


def _show_source(step: Inspector, number: int, as_json: bool) -> None:
    groups, spec = step.groups(), step.compiler.spec
    _check_number(number, len(groups))
    source = step.source(groups[number])
    if as_json:
        text.print_json(dispatch=number, language=back_end_of(spec).language, source=source)
    else:
        print(source.strip())


def _draw(step: Inspector, path: Path, only: str | None, as_json: bool) -> None:
    groups = step.groups()
    numbers = range(len(groups))
    if only is not None:
        first, last = _bounds(only)
        _check_number(first, len(groups))
        numbers = numbers[first : last + 1]
    drawn = picture.render(picture.to_dot(groups, numbers), _format(path))
    with file_errors(f"cannot write {str(path)!r}"), replacing(path) as file:
        file.write(drawn)
    if as_json:
        text.print_json(picture=str(path), dispatches=len(numbers))
    else:
        print(f"Drew {len(numbers)} dispatches in {printable(str(path))}")


def _show_dispatches(plan: ExecutionPlan, as_json: bool) -> None:
    pairs = list(zip(plan.dispatches, plan.dependencies(), strict=True))
    if as_json:
        text.print_json(dispatches=[{**text.dispatch_fields(each), "after": after} for each, after in pairs])
        return
    rows = [
        [
            str(number),
            ",".join(map(str, after[-3:])) + "+" * (len(after) > 3) or "-",
            text.size(each.nbytes),
            text.count(each.flops),
            *text.dispatch_cells(each, each.origins),
        ]
        for number, (each, after) in enumerate(pairs)
    ]
    text.print_table(["#", "after", "bytes", "flops", "kernel"], rows)


def _show_memory(plan: ExecutionPlan, as_json: bool) -> None:
    lives = lifetimes(plan)
    scratch = [life for life in lives if life.buffer.slot is None]
    slots = {life.buffer.slot: life.buffer.type for life in lives if life.buffer.slot is not None}
    if as_json:
        text.print_json(
            arenas=plan.arenas,
            slots=[{"name": name, **type._asdict(), "bytes": type.nbytes} for name, type in slots.items()],
            scratch=[
                {"arena": buffer.arena, "offset": buffer.offset, "bytes": buffer.type.nbytes}
                | {**buffer.type._asdict(), "constant": constant, "first": first, "last": last}
                for buffer, constant, first, last in scratch
            ],
        )
        return
    totals = Counter[str]()
    for name, type in slots.items():
        totals[name.partition(":")[0]] += type.nbytes
    unshared = sum(life.buffer.type.nbytes for life in scratch)
    rows = [[text.size(nbytes), kind] for kind, nbytes in totals.most_common()]
    rows.append(
        [text.size(sum(plan.arenas)), f"scratch, for {len(scratch)} tensors of {text.size(unshared)} in all"]
    )
    rows.append([text.size(totals.total() + sum(plan.arenas)), "total"])
    text.print_table(["size", "holds"], rows)
    print()
    rows = [
        [
            str(buffer.arena),
            f"{buffer.offset:,}",
            text.size(buffer.type.nbytes),
            "always" if constant else f"{first}-{last}",
            f"{buffer.type}{' constant' * constant}",
        ]
        for buffer, constant, first, last in scratch
    ]
    text.print_table(["arena", "offset", "size", "dispatches", "tensor"], rows)
