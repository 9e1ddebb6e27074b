"""The MODEL argument, and the options of every command that builds one."""

import argparse
import contextlib
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..frontend.analysis import graph_info
from ..frontend.analysis.traversal import is_softmax
from ..frontend.graph import Graph
from ..frontend.importers import load_onnx
from ..ir.state.precision import PRECISIONS
from ..ir.support.errors import InputError
from ..ir.support.files import as_path
from ..train.build.bounds import AUTO, EXACT
from ..train.build.sessions import TrainingOptions
from ..train.optim.optimizer import Optimizer
from .workloads import WORKLOADS

OPTIMIZERS = {
    "sgd": Optimizer.sgd(1e-3),
    "momentum": Optimizer.sgd(1e-3, momentum=0.9),
    "adam": Optimizer.adam(1e-4),
    "adamw": Optimizer.adamw(1e-4),
    "rmsprop": Optimizer.rmsprop(1e-4),
    "adagrad": Optimizer.adagrad(1e-3),
}
_LEAST_PROBABILITY = 1e-30


class Model(NamedTuple):
    """`keywords` are for `build_engine`, or for the build function that `training` calls for."""

    graph: Graph
    training: bool
    sizes: dict[str, int]
    keywords: TrainingOptions


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"an .onnx file, file.py:function, which returns a Graph, or one of {', '.join(WORKLOADS)}",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--device", help="auto, cuda, cuda:1, vulkan, metal or cpu (default: as in a build)")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32", help="default: fp32")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--inference", action="store_true", help="the forward pass, not the training step")
    mode.add_argument("--optimizer", choices=OPTIMIZERS, help="default: a workload's own, or else sgd")
    parser.add_argument(
        "--size", action="append", default=[], metavar="NAME=N", help="the value of a named size; may repeat"
    )
    parser.add_argument(
        "--bounds", action="append", default=[], metavar="NAME=N,N", help="numbers, auto or exact; may repeat"
    )


def model_of(arguments: argparse.Namespace) -> Model:
    sizes = dict(map(_size, arguments.size))
    keywords = TrainingOptions(
        device=arguments.device,
        precision=arguments.precision,
        tuning=arguments.tuning,
        bounds=bounds_of(arguments.bounds),
    )
    if arguments.optimizer:
        keywords["optimizer"] = OPTIMIZERS[arguments.optimizer]
    elif not arguments.inference and arguments.model in WORKLOADS:
        keywords["optimizer"] = WORKLOADS[arguments.model].optimizer
    if arguments.optimizer:
        return Model(load_for_training(arguments.model), True, sizes, keywords)
    graph = load_model(arguments.model)
    return Model(graph, not (arguments.inference or _lacks_loss(arguments.model, graph)), sizes, keywords)


def add_tuning_argument(
    parser: argparse.ArgumentParser, help: str = "tuning records to use, or off (default: as in a build)"
) -> None:
    parser.add_argument(
        "--tuning", type=lambda text: False if text == "off" else text, metavar="PATH", help=help
    )


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not (name and value.isdecimal() and len(value) < 12 and int(value)):
        raise InputError(f"--size takes NAME=N with a positive N, such as batch=32, but got {text!r}")
    return name, int(value)


def values_by_name(texts: Sequence[str], option: str, others: str = "") -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for given in texts:
        name, _, rest = given.rpartition("=")
        values = [value.strip() for value in rest.split(",")]
        if not (name and all(value.isdecimal() and len(value) < 12 for value in values)):
            raise InputError(
                f"{option} takes NAME=N{others} or NAME=N,N, such as batch=1,32, but got {given!r}"
            )
        found.setdefault(name, []).extend(map(int, values))
    return found


def bounds_of(texts: Sequence[str]) -> dict[str, str | list[int]]:
    words = {text: found for text in texts if (found := re.fullmatch(f"(.+)=({AUTO}|{EXACT})", text))}
    numbers = values_by_name(
        [text for text in texts if text not in words], "--bounds", ", NAME=auto, NAME=exact"
    )
    if both := [found[1] for found in words.values() if found[1] in numbers]:
        raise InputError(f"--bounds gives {both[0]!r} both numbers and a word")
    return {**numbers, **{found[1]: found[2] for found in words.values()}}


def _is_onnx(text: str) -> bool:
    return text.lower().endswith(".onnx")


def _lacks_loss(text: str, graph: Graph) -> bool:
    return _is_onnx(text) and graph_info.output_tensors(graph)[0].shape not in ((), (1,))


def load_for_training(text: str, scores: bool = False, label_input: str = "labels") -> Graph:
    """An ONNX file with no loss is taken for a classifier, and gets the cross-entropy of its first output."""
    graph = load_model(text, scores)
    if _lacks_loss(text, graph):
        outputs = graph_info.output_tensors(graph)
        logits = outputs[0]
        if logits.dtype != "float32" or len(logits.shape) < 2 or logits.shape[-1] == 1:
            raise InputError(
                f"{text} gives neither a loss nor scores of classes: add a loss in file.py:function"
            )
        if is_softmax(logits):
            logits = graph.log(graph.maximum(logits, _LEAST_PROBABILITY))
        labels = graph.input(label_input, logits.shape[:-1], "int32")
        graph.set_outputs([graph.cross_entropy_loss(logits, labels), *outputs])
    return graph


def load_model(text: str, scores: bool = False) -> Graph:
    """The graph of a built-in workload or an ONNX file, or the one that `file.py:function` returns."""
    if _is_onnx(text):
        return load_onnx(text)
    if text in WORKLOADS:
        return WORKLOADS[text].graph(scores=scores)
    file, _, name = text.rpartition(":")
    if not (file and name):
        raise InputError(
            f"MODEL is file.py:function or one of {', '.join(WORKLOADS)}, or an .onnx file, but got {text!r}"
        )
    path = as_path(file).absolute()
    if not path.is_file():
        raise InputError(f"there is no file {file!r}")
    with _users_code(path, f"loading {file}"):
        function = runpy.run_path(str(path), run_name=path.stem.strip("_") or "model").get(name)
    if not callable(function):
        raise InputError(f"{file} has no function {name!r}")
    with _users_code(path, text):
        graph = function()
    if not isinstance(graph, Graph):
        raise InputError(f"{text} must return a Graph, but returned {type(graph).__name__}")
    return graph


@contextlib.contextmanager
def _users_code(path: Path, doing: str) -> Iterator[None]:
    """Lets it import its neighbours, keeps what it prints out of the command's result, and words failures."""
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"{doing} failed{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
