"""Checks models from transformers, timm and peft against PyTorch, then times a step of each beside it.

On CUDA that is in bf16 beside PyTorch's best, and on the CPU in f32 beside PyTorch eager. All builds run at
once, each in some 3 GiB of the host's memory, and so take longer than they would alone.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import gradkiln as gk
from gradkiln.backends.devices import open_device

from benchmarks.common import imported_jobs
from benchmarks.common.imported_models import SUITES, Model
from benchmarks.common.side_by_side import Fields, Job, share_the_cores, side_by_side
from benchmarks.common.timing import CACHES

# The same network is also timed as `gk.models` has it.
_TWIN = "llama-hf"
# A step's columns: the heading, the field and its format.
COLUMNS = (
    ("PyTorch, ms", "pytorch_ms", ".2f"),
    ("ours, ms", "ms", ".2f"),
    ("ratio", "ratio", ".2f"),
    ("its MiB", "pytorch_mib", ","),
    ("our MiB", "mib", ","),
    ("its build, s", "pytorch_build_s", ".0f"),
    ("our build, s", "build_s", ".0f"),
)


def check(models: Mapping[str, Model], args: argparse.Namespace) -> Iterator[tuple[Fields, str]]:
    jobs = {name: partial(imported_jobs.check, model, args.device) for name, model in models.items()}
    for name, row in side_by_side(jobs, args.deadline):
        line = f"{name:<16}"
        if "agrees" in row:
            line += "agrees" if row["agrees"] else "DOES NOT AGREE"
            for kind in ("gradient", "change"):
                line += "; worst {} {:.2f} of the allowed, in {}".format(
                    kind, *row[f"{kind}_error_over_allowed"]
                )
        yield {"workload": name} | row, line


def step_lines(row: Fields) -> str:
    cells = [(format(row[key], spec) if key in row else "-").rjust(len(head)) for head, key, spec in COLUMNS]
    return "\n".join([f"{row['workload']:<16}" + "  ".join(cells), *row.get("kernels", ())])


def paired(jobs: Mapping[tuple[str, str], Job], seconds: float) -> Iterator[Fields]:
    """A row for each workload. Its jobs are keyed by its name and their fields' prefix, PyTorch's first."""
    row = Fields()
    for (name, prefix), fields in side_by_side(jobs, seconds):
        row |= {"workload": name} | {prefix + key: value for key, value in fields.items()}
        if not prefix:
            if "ms" in row and "pytorch_ms" in row:
                row["ratio"] = row["pytorch_ms"] / row["ms"]
            yield row
            row = {}


def _llama(g: gk.Graph, theirs: Any) -> gk.models.Llama:
    sizes = theirs.vocab_size, theirs.num_hidden_layers, theirs.hidden_size, theirs.intermediate_size
    heads = theirs.num_attention_heads, theirs.num_key_value_heads
    return gk.models.Llama(g, gk.models.LlamaConfig(*sizes, *heads))


def steps(models: Mapping[str, Model], args: argparse.Namespace) -> Iterator[tuple[Fields, str]]:
    peer = imported_jobs.pytorch_best if args.device == "cuda" else imported_jobs.pytorch_eager
    jobs: dict[tuple[str, str], Job] = {}
    for name, model in models.items():
        if not args.no_peer:
            jobs[name, "pytorch_"] = partial(peer, model)
        jobs[name, ""] = partial(imported_jobs.ours, model, args.device, args.profile)
    if _TWIN in models:
        own = partial(imported_jobs.of_our_own, _llama)
        jobs["gk.models.Llama", ""] = partial(
            imported_jobs.ours, models[_TWIN], args.device, args.profile, own
        )
    yield {}, " " * 16 + "  ".join(heading for heading, _, _ in COLUMNS)
    ratios = []
    for row in paired(jobs, args.deadline):
        if "ratio" in row:
            ratios.append(row["ratio"])
        yield row, step_lines(row)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        line = f"geometric mean {mean:.2f}, over {len(ratios)} of {len(models)} models"
        yield {"geometric_mean": mean, "models": len(ratios), "of": len(models)}, line


SECTIONS = {section.__name__: section for section in (check, steps)}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SUITES, default="cuda", help="each has a suite of its own")
    parser.add_argument(
        "--workload", nargs="+", choices=[name for suite in SUITES.values() for name in suite]
    )
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--no-peer", action="store_true", help="time gradkiln alone")
    parser.add_argument("--profile", action="store_true", help="list our heaviest kernels under each model")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds for a section's builds")
    parser.add_argument("--json", metavar="FILE", default=os.devnull, help="also write each row to this file")
    return parser.parse_args()


def main() -> None:
    args, known = _arguments(), SUITES["cuda"] | SUITES["cpu"]
    models = {name: known[name] for name in args.workload or SUITES[args.device]}
    card, failed = open_device(args.device).spec.name, False
    print(card, flush=True)
    share_the_cores(args.device)
    with open(args.json, "w") as file:
        for section in args.only:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                os.environ.update({variable: os.path.join(folder, variable) for variable in CACHES})
                for row, line in SECTIONS[section](models, args):
                    errors = [f"  {key}: {row[key]:.500}" for key in ("error", "pytorch_error") if key in row]
                    failed |= bool(errors) or row.get("agrees") is False
                    print(line, *errors, sep="\n", flush=True)
                    if row:
                        print(json.dumps({"section": section, "card": card} | row), file=file, flush=True)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
