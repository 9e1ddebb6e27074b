"""A module as a shared library and a C header."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ...backends.cpu import host
from ...backends.cpu.binary import unpack
from ...ir.device import DeviceSpec
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, DeviceError, InputError
from ...ir.support.files import file_errors, replacing
from ..module.contents import Contents, Values
from . import device_tables
from .header import FIRST_WORDS, header, literal
from .tables import Tables

# Code reaches the data with 32-bit offsets.
MOST_DATA_BYTES = 2**31 - 2**27

_BACK_ENDS = {"cpu": device_tables.cpu, "cuda": device_tables.cuda}
_FUNCTIONS = (
    "open close input_elements output_elements size_problem size_name input_name output_name "
    "set_weight message"
)


def check_library(path: Path, spec: DeviceSpec) -> None:
    """Refuses what could not be made, before anything is compiled."""
    if spec.backend not in _BACK_ENDS:
        raise InputError(
            f"a shared library can be made only for the CPU and CUDA, not for {spec.backend}: "
            "export a module, and run it with gk.load"
        )
    if platform.system() != "Linux":
        raise DeviceError(f"a shared library can be made only on Linux, not on {platform.system()}")
    if header_path(path).name == path.name:
        raise InputError(f"{path} would be the library's header too: name it like libmodel.so")
    if _is_foreign(header_path(path)):
        raise DataError(
            f"the header of {path} would replace {header_path(path)}, which gradkiln did not write: "
            "move it, or give the library another name"
        )
    _compiler()


def _is_foreign(header: Path) -> bool:
    if not os.path.isfile(header):
        return False
    try:
        with open(header, "rb") as file:
            return file.read(len(FIRST_WORDS)) not in (b"", FIRST_WORDS.encode())
    except OSError:
        return True


def _stem(path: Path) -> str:
    stem = re.sub(r"\.so(\.[0-9]+)*$|\.[^.]*$", "", path.name)
    return stem.removeprefix("lib") or stem or "model"


def header_path(path: Path) -> Path:
    """`libmnist.so` has `mnist.h`."""
    return path.parent / f"{_stem(path)}.h"


def prefix(path: Path) -> str:
    """What the library's C names start with."""
    name = re.sub("[^A-Za-z0-9]+", "_", _stem(path)).strip("_")
    return name if name[:1].isalpha() and name != "gradkiln" else f"model_{name}".rstrip("_")


def _compiler() -> list[str]:
    named = os.environ.get("CC", "").strip()
    try:
        choices = [shlex.split(named)] if named else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise InputError(f"CC is {named!r}, which is not a command: {error}") from None
    for command in choices:
        if shutil.which(command[0]):
            return command
    problem = (
        f"CC names {named!r}, which is not found" if named else "there is no cc, gcc or clang on the PATH"
    )
    raise DeviceError(
        f"making a shared library needs a C compiler, but {problem}. "
        "Install one (gcc and libc6-dev on Debian), or export a module, which needs none"
    )


def write_library(path: Path, contents: Contents, values: Values) -> None:
    name, tables = prefix(path), Tables(contents, values)
    sources = _sources(tables, name, contents)
    if tables.nbytes > MOST_DATA_BYTES:
        raise InputError(
            f"a shared library holds at most {MOST_DATA_BYTES:,} bytes of weights, "
            f"and these take {tables.nbytes:,}: export a module"
        )
    if cut := [weight.name for weight in contents.weights if "\0" in weight.name]:
        raise InputError(f"a C string cannot hold the name {listed(cut)}: export a module")
    declarations = header(contents, name, host.MAX_THREADS)
    with (
        file_errors(f"cannot write the library {path}", ValueError),
        tempfile.TemporaryDirectory(prefix="gradkiln-") as folder,
    ):
        built = _link(Path(folder), contents, tables, sources | {"model.h": declarations})
        with (
            replacing(header_path(path)) as file,
            replacing(path) as library,
            open(built, "rb") as source,
        ):
            file.write(declarations.encode())
            shutil.copyfileobj(source, library)


def _sources(tables: Tables, name: str, contents: Contents) -> dict[str, str]:
    """By file name. It also adds the back end's data to the tables."""
    target, back_end = contents.target, f"{contents.target.backend}.c"
    texts = {
        file: Path(__file__).with_name(file).read_text("ascii")
        for file in ("model.c", "generate.c", back_end)
    }
    tables.declare(f"#define PUBLIC(x) {name}_##x\n#define CONSTANT(x) {name.upper()}_##x")
    tables.define(BACK_END=literal(back_end), ARCH=literal(target.arch), MOST_THREADS=host.MAX_THREADS)
    texts["tables.h"] = tables.take_text()
    _BACK_ENDS[target.backend](tables, target.arch)
    texts["device_tables.h"] = tables.take_text()
    functions = [*_FUNCTIONS.split(), *(["generate", "default_options"] if contents.generation else ["run"])]
    exported = " ".join(f"{name}_{function};" for function in functions)
    return texts | {"exports.map": f"{{ global: {exported} local: *; }};\n"}


def _link(folder: Path, contents: Contents, tables: Tables, texts: dict[str, str]) -> Path:
    """No file name that the compiler sees comes from the user."""
    # Cubins are among the data.
    linked = contents.plans if contents.target.backend == "cpu" else []
    binaries = dict.fromkeys(binary for plan in linked for binary in plan.binaries)
    objects = {
        f"{n}.o": data for n, data in enumerate(data for binary in binaries for data in unpack(binary))
    }
    for file, data in (objects | {file: text.encode() for file, text in texts.items()}).items():
        (folder / file).write_bytes(data)
    with open(folder / "data.bin", "wb") as stream:
        stream.writelines(tables.data)
    # The pool's workers never end, so the library must not be unloaded under them.
    linking = "-Wl,--version-script=exports.map,--no-undefined,-z,nodelete,-z,noexecstack"
    program, *options = _compiler()
    command = [os.path.abspath(shutil.which(program) or program), *options, "-std=gnu11", "-O2", "-fPIC"]
    command += [
        "-shared",
        "-pthread",
        linking,
        "-o",
        "model.so",
        "model.c",
        *objects,
        "-lm" if linked else "-ldl",
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode or not (folder / "model.so").is_file():
        raise DeviceError(
            f"{program} could not make a library for {contents.target}; CC names another compiler. "
            f"It said:\n{done.stderr[-2000:]}"
        )
    return folder / "model.so"
