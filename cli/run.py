"""Run a module on arrays from files, without the compiler; or say what it takes and gives."""

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..deploy.module.archive import read_module
from ..deploy.module.array_files import read_arrays
from ..deploy.module.contents import Contents
from ..deploy.module.module import load
from ..deploy.module.routes import exact_sizes, needs, served
from ..ir.support.errors import InputError
from ..ir.support.files import as_path, file_errors, replacing
from ..ir.support.origins import printable
from ..ir.types import show
from . import text

EXAMPLES = """\
gradkiln run mnist.gkm images.npy -o outputs.npz
gradkiln run model.gkm ids=ids.npy mask=mask.npy --weights newer.safetensors --json
gradkiln run model.gkm --describe"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "module", type=as_path, metavar="MODULE", help="what `gradkiln export` wrote; trust it like a program"
    )
    # With nargs="*", argparse would refuse inputs that follow an option.
    inputs = add(
        "inputs",
        nargs="+",
        default=[],
        metavar="INPUT",
        help="NAME=FILE.npy, an .npz of arrays by name, or one .npy for a module with one input",
    )
    inputs.required = False
    add(
        "-o",
        "--out",
        type=as_path,
        metavar="FILE",
        help="an .npz for the outputs, or an .npy for the only one",
    )
    add("--weights", type=as_path, metavar="FILE", help="safetensors or .npz that replaces the module's own")
    add("--device", help="such as cuda:1 (default: the first of the module's back end)")
    add("--describe", action="store_true", help="print its target, inputs, outputs and sizes; run no code")
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.describe:
        contents, _ = read_module(arguments.module)
        text.print_json(**describe(contents)) if arguments.json else print_description(contents)
        return
    if arguments.out and arguments.out.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"the outputs are saved as an .npz or an .npy, but -o names {arguments.out}")
    with load(arguments.module, arguments.device, arguments.weights) as module:
        inputs: dict[str, np.ndarray] = {}
        for given in arguments.inputs:
            for name, array in _read_input(given, list(module.inputs)).items():
                if inputs.setdefault(name, array) is not array:
                    raise InputError(f"the input {name!r} is given twice")
        names = [f"output{n}" if name is None else name for n, name in enumerate(module.outputs)]
        outputs = dict(zip(names, module.run(inputs), strict=True))
    if arguments.out:
        _save(arguments.out, outputs)
    if arguments.json:
        text.print_json(outputs=[_as_json(*each, values=not arguments.out) for each in outputs.items()])
        return
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype}{show(array.shape)}")
        if not arguments.out:
            print(array)


def _read_input(given: str, names: list[str]) -> Mapping[str, np.ndarray]:
    """Both names and paths may hold `=`."""
    name = max((name for name in names if given.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in given and not as_path(given).exists():
        name = given.partition("=")[0]
    path = as_path(given if name is None else given[len(name) + 1 :])
    arrays = read_arrays(path)
    if isinstance(arrays, dict):
        if name is not None:
            raise InputError(f"{path} holds arrays by name, so give it without {name}=")
        return arrays
    if name is None and len(names) != 1:
        raise InputError(f"say which input {path} is, as NAME={path}; the module takes {names}")
    return {names[0] if name is None else name: arrays}


def _save(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    alone = path.suffix.lower() == ".npy"
    if alone and len(outputs) > 1:
        raise InputError(f"an .npy holds one array, but there are {len(outputs)} outputs: name an .npz")
    with file_errors(f"cannot write {path}", UnicodeError), replacing(path) as file:
        if alone:
            np.save(file, next(iter(outputs.values())))
            return
        # `np.savez` would take some names for its own arguments.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _as_json(name: str, array: np.ndarray, values: bool) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become null."""
    fields = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    if values:
        fields["values"] = np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
    return fields


def describe(contents: Contents) -> dict[str, Any]:
    return {
        "target": str(contents.target),
        "precision": contents.precision,
        "inputs": [{"name": p.name, "dtype": p.dtype, "shape": p.shape} for p in contents.inputs],
        "outputs": [{"name": p.name, "dtype": p.dtype, "shape": p.shape} for p in contents.outputs],
        "weights": [{"name": weight.name, "shape": weight.shape} for weight in contents.weights],
        "sizes": [variant.sizes for variant in contents.variants],
        "any_size": contents.batch,
        "bounded": [variant.run_time.names for variant in contents.variants],
        "conditions": needs(contents),
        "exact_sizes": exact_sizes(contents),
    } | ({"generator": _generator_sizes(contents)} if contents.generation else {})


def _generator_sizes(contents: Contents) -> dict[str, int]:
    sizes = contents.generation.layout[:3] if contents.generation else ()
    return dict(zip(("batch", "capacity", "vocabulary"), sizes, strict=False))


def print_description(contents: Contents) -> None:
    lines = [f"target: {contents.target}, {contents.precision}"]
    lines += (f"generator's {name}: {size}" for name, size in _generator_sizes(contents).items())
    for kind, ports in (("input", contents.inputs), ("output", contents.outputs)):
        lines += (f"{kind} {port.name or n}: {port.dtype}{show(port.shape)}" for n, port in enumerate(ports))
    for name, values in served(contents).items():
        why = exact_sizes(contents).get(name)
        lines.append(f"{name}: {values}" + (f", because {why}" if why else ""))
    lines += (f"condition: {need}" for need in needs(contents))
    print("\n".join(map(printable, lines)))
