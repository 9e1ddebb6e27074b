"""Compile a model's forward pass ahead of time, as a module or a shared library."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..deploy.c.library import header_path
from ..deploy.export.export import FORMATS, Source, write
from ..deploy.module.contents import Values, Weight, values_of
from ..deploy.module.targets import target_spec
from ..deploy.module.weights import fitted
from ..frontend.analysis import graph_info, parameter_info
from ..frontend.graph import Graph
from ..frontend.importers.torch_names import names_of
from ..frontend.provenance import provenance_of
from ..ir.state.precision import PRECISIONS
from ..ir.support.checks import listed
from ..ir.support.errors import InputError
from ..ir.support.files import as_path
from ..ir.types import TensorType
from ..train.build import options
from ..train.build.tuning_records import records_for_build
from ..train.engine.arrays import as_held
from . import text
from .model import add_model_argument, add_tuning_argument, bounds_of, load_model, values_by_name
from .run import describe, print_description
from .workloads import WORKLOADS

EXAMPLES = """\
gradkiln export mnist --weights weights.safetensors --target cpu -o mnist.gkm
gradkiln export model.py:build --weights w.npz --outputs logits --size batch=1,64 --target cuda:sm_89 -o m.gkm
gradkiln export bert.onnx --size batch=1,8 --bounds seq=128,512 -o bert.gkm
gradkiln export model.onnx --target cpu:x86-64-v3 --format so -o libmodel.so"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument
    add("-o", "--out", type=as_path, metavar="PATH", required=True, help="the file to write")
    add("--weights", type=as_path, metavar="FILE", help="safetensors or .npz (default: the initial values)")
    add("--target", metavar="T", help="a device, cuda:sm_89 or cpu:x86-64-v3 (default: as in a build)")
    add("--format", choices=FORMATS, default="module", help="so is a shared library with a C header")
    add("--precision", choices=PRECISIONS, default="fp32", help="default: fp32")
    add("--outputs", nargs="+", metavar="NAME", help="names or indices (default: all; a workload's scores)")
    add("--size", action="append", default=[], metavar="NAME=N,N", help="values to build for; may repeat")
    add("--bounds", action="append", default=[], metavar="NAME=N,N", help="serve any value up to these")
    add_tuning_argument(parser)
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    sizes, bounds = values_by_name(arguments.size, "--size"), bounds_of(arguments.bounds)
    model_file = None if arguments.model in WORKLOADS else arguments.model
    for source_file in (arguments.weights, model_file, arguments.model.rpartition(":")[0]):
        if source_file and os.path.realpath(as_path(source_file)) == os.path.realpath(arguments.out):
            raise InputError(f"-o would replace {source_file}, which the export reads")
    spec = target_spec(arguments.target)
    graph = options.check_graph(load_model(arguments.model, scores=True))
    names = graph_info.output_names(graph)
    outputs: list[int | str] | None = [1] if arguments.model in WORKLOADS else None
    if arguments.outputs:
        outputs = [
            int(n) if n not in names and n.isdecimal() and len(n) < 10 else n for n in arguments.outputs
        ]

    def read(weights: Sequence[Weight]) -> Values:
        # A file from an earlier import of an ONNX model may lack these.
        wanted = [
            w._replace(state=True) if w.name in provenance_of(graph).once_constant else w for w in weights
        ]
        given = (
            {}
            if arguments.weights is None
            else fitted(arguments.weights, wanted, graph.parameters, names_of(graph))
        )
        return _with_initial_values(graph, weights, given)

    records = records_for_build(arguments.tuning, spec)
    source = Source(graph, arguments.precision, read, records, storages=parameter_info.storages(graph))
    contents = write(source, arguments.out, outputs, sizes, spec, arguments.format, bounds)
    files = [arguments.out, *[header_path(arguments.out)] * (arguments.format == "so")]
    if arguments.weights is None and contents.weights:
        print("gradkiln: without --weights, the model's initial values were exported", file=sys.stderr)
    if arguments.json:
        text.print_json(files=list(map(str, files)), **describe(contents))
    else:
        for file in files:
            print(f"wrote {file} ({text.size(file.stat().st_size)})")
        print_description(contents)


def _with_initial_values(graph: Graph, weights: Sequence[Weight], given: Mapping[str, Any]) -> Values:
    wanted = {w.name: w for w in weights}

    def read(name: str) -> Any:
        value = given[name] if name in given else parameter_info.initial_value(graph, name, 0)
        type = TensorType(wanted[name].shape)
        held = as_held(value, type, wanted[name].storage, f"parameter {name!r}")
        return held.reshape(type.shape) if isinstance(held, np.ndarray) else held

    if unset := [
        w.name
        for w in weights
        if w.name not in given and parameter_info.declared_initial(graph, w.name) is None
    ]:
        raise InputError(f"no value for the parameter {listed(unset)}: give --weights")
    # Initial values are drawn once, since a user's initializer may give others the next time.
    initial = {w.name: read(w.name) for w in weights if w.name not in given}
    return values_of(weights, lambda name: initial[name] if name in initial else read(name))
