"""Checks and times a PyTorch script's own loop, with a scheduler and another batch in each step.

loop      `gk.compile` beside the bare Session
eager     `gk.compile` beside the eager script, on the diffusion MLP under SGD
back_end  `torch.compile` with our back end beside mode="reduce-overhead", both with PyTorch's fused AdamW
muon      `gk.compile` beside the eager script, on a small GPT whose matrices Muon updates

On a GPU the imported models run in bf16. The diffusion MLP, and all on the CPU, run in f32. With Vulkan,
PyTorch uses CUDA, and there is no back_end.
"""

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from gradkiln.backends.devices import open_device

from benchmarks.common import loop_jobs as jobs
from benchmarks.common.imported_models import SUITES, Model
from benchmarks.common.side_by_side import Fields, Job, share_the_cores, side_by_side
from benchmarks.common.workloads import WORKLOADS as MLPS


def _gpt(batch: int, length: int, layers: int, width: int, vocabulary: int) -> Model:
    sizes = {"n_layer": layers, "n_embd": width, "n_head": max(width // 64, 1), "n_positions": length}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0}
    return Model("CausalLM", "gpt2", batch, length, sizes | tokens)


WORKLOADS: dict[str, jobs.Workload] = {
    "diffusion": jobs.MlpWorkload(MLPS["diffusion"]),
    "small-gpt": _gpt(16, 256, layers=6, width=384, vocabulary=1024),
    "tiny-gpt": _gpt(2, 8, layers=1, width=16, vocabulary=32),
    **SUITES["cuda"],
    **SUITES["cpu"],
}


class Section(NamedTuple):
    ours: jobs.Loop
    optimizers: jobs.Optimizers
    others: dict[str, partial[Iterator[Fields]]]


_EAGER = {"eager": partial(jobs.timed, jobs.script)}
SECTIONS = {
    "loop": Section(jobs.one_plan, jobs.adamw, {"session": partial(jobs.bare_session)}),
    "eager": Section(jobs.one_plan, jobs.sgd, _EAGER),
    "back_end": Section(
        jobs.back_end, jobs.adamw, {"reduce-overhead": partial(jobs.timed, jobs.reduce_overhead)}
    ),
    "muon": Section(jobs.one_plan, jobs.muon, _EAGER),
}


def _contest(section: Section, name: str, args: argparse.Namespace) -> dict[str, Job]:
    precision = "bf16" if args.device != "cpu" and name != "diffusion" else "fp32"
    setting = jobs.Setting(WORKLOADS[name], args.device, precision, section.optimizers)
    contest: dict[str, Job] = {"ours": partial(jobs.timed, section.ours, setting)}
    contest |= {other: partial(job, setting) for other, job in section.others.items()}
    if args.check is None or name in args.check:
        contest["check"] = partial(jobs.checked, section.ours, setting)
    return contest


def _rows(section: Section, names: Sequence[str], args: argparse.Namespace) -> Iterator[tuple[str, Fields]]:
    """A rate is ours over the other's, so above 1 we are the faster."""
    for first in range(0, len(names), args.together):
        contests = {name: _contest(section, name, args) for name in names[first : first + args.together]}
        everyone = {(name, side): job for name, each in contests.items() for side, job in each.items()}
        results = side_by_side(everyone, args.deadline)
        for name, group in itertools.groupby(results, lambda result: result[0][0]):
            row = {side: fields for (_, side), fields in group}
            timed = [other for other in section.others if "ms" in row[other] and "ms" in row["ours"]]
            yield name, row | {"rates": {other: row[other]["ms"] / row["ours"]["ms"] for other in timed}}


def _line(name: str, row: Fields) -> str:
    parts = []
    if "agrees" in (check := row.get("check", {})):
        parts.append(f"{'agrees' if check['agrees'] else 'DOES NOT AGREE'} ({check['distance']:.1e})")
    for side, fields in row.items():
        if "ms" in fields:
            rate = f" ({row['rates'][side]:.2f}x)" if side in row["rates"] else ""
            parts.append(f"{side} {fields['ms']:.3f} ms{rate}")
        if "error" in fields:
            parts.append(f"{side} FAILED: {fields['error']:.300}")
    return f"  {name:<16}" + ", ".join(parts)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=[*SUITES, "vulkan"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, metavar="NAME", help=" ".join(WORKLOADS))
    parser.add_argument(
        "--only",
        nargs="+",
        choices=SECTIONS,
    )
    parser.add_argument("--check", nargs="*", choices=WORKLOADS, metavar="NAME", help="check only these")
    parser.add_argument("--together", type=int, default=1, help="workloads to build at once, in 10 GiB each")
    parser.add_argument("--deadline", type=float, default=900, help="seconds for those builds")
    parser.add_argument("--json", metavar="FILE", default=os.devnull, help="also write each row to this file")
    args = parser.parse_args()
    served = [title for title in SECTIONS if args.device != "vulkan" or title != "back_end"]
    args.only = args.only or served
    if not set(args.only) <= set(served):
        parser.error("torch.compile cannot use Vulkan")
    return args


def main() -> None:
    args, failed = _arguments(), False
    card, suite = open_device(args.device).spec.name, list(SUITES["cpu" if args.device == "cpu" else "cuda"])
    defaults = {"loop": suite, "eager": ["diffusion"], "back_end": suite, "muon": ["small-gpt"]}
    print(card, flush=True)
    share_the_cores(args.device)
    with open(args.json, "w") as file:
        for title in args.only:
            print(title, flush=True)
            rates: dict[str, list[float]] = {}
            for name, row in _rows(SECTIONS[title], args.workload or defaults[title], args):
                failed |= any("error" in each or each.get("agrees") is False for each in row.values())
                print(_line(name, row), flush=True)
                print(
                    json.dumps({"section": title, "card": card, "workload": name} | row),
                    file=file,
                    flush=True,
                )
                for other, rate in row["rates"].items():
                    rates.setdefault(other, []).append(rate)
            for other, each in rates.items():
                print(
                    f"  beside {other}: {statistics.geometric_mean(each):.2f}x, geometric mean of {len(each)}"
                )
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
