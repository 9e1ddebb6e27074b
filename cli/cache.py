"""Show the cache of plans and kernels, or clear it."""

import argparse
from pathlib import Path

from ..ir.support import cache_folder
from ..ir.support.cache_folder import KERNEL, PLAN, VARIABLE, CacheFolder, cache_path, check_private
from ..ir.support.files import file_errors
from ..ir.support.origins import printable
from . import text

EXAMPLES = """\
gradkiln cache
gradkiln cache --clear"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove its entries, and nothing else")
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    path, files, removed = cache_path(), [], []
    if path is not None:
        folder = CacheFolder(path)
        with file_errors(f"cannot {'clear' if arguments.clear else 'read'} the cache {path}"):
            removed = folder.files() if arguments.clear else []
            for file in removed:
                folder.remove(file)
            files = folder.files()
    plans, kernels = (sum(file.kind == kind for file in files) for kind in (PLAN, KERNEL))
    nbytes, freed = (sum(file.nbytes for file in each) for each in (files, removed))
    problem = _problem(path) if path else None
    if arguments.json:
        text.print_json(
            folder=path and str(path),
            plans=plans,
            kernels=kernels,
            bytes=nbytes,
            most_bytes=cache_folder.MOST_BYTES,
            removed_bytes=freed,
            problem=problem,
        )
    elif path is None:
        print(f"the cache is off, since {VARIABLE} is `off`")
    else:
        rows = {
            "folder": printable(str(path)),
            "plans": plans,
            "kernels": kernels,
            "size": f"{text.size(nbytes)} of {text.size(cache_folder.MOST_BYTES)}",
            **({"removed": text.size(freed)} if arguments.clear else {}),
            **({"not used": problem} if problem else {}),
        }
        print("\n".join(f"{name:<10}{value}" for name, value in rows.items()))


def _problem(path: Path) -> str | None:
    try:
        check_private(path.stat())
    except FileNotFoundError:
        return None
    except OSError as error:
        return str(error)
    return None
