"""Times training steps and a large matmul through Vulkan, beside PyTorch's best on CUDA on the same card.

All are in bf16 but diffusion, which is in f32. bert-base goes through `gk.compile`, and the matmul is 4096
cubed. All builds and checks run at once, and then each side has the card alone.
"""

import argparse
import itertools
import json
import os
from collections.abc import Iterator
from functools import partial

from benchmarks.common.side_by_side import Fields, share_the_cores, side_by_side

NAMES = "smollm2-short", "chargpt", "resnet18", "bert-base", "diffusion", "matmul"


def _job(name: str, side: str) -> Iterator[Fields]:
    """The import takes seconds, for which no build should wait on the first process."""
    from benchmarks.common import vulkan_jobs

    return vulkan_jobs.run(name, side)


def _verdict(fields: Fields) -> str:
    details = [fields["why"]] if "why" in fields else []
    for kind in ("gradient", "change", "result"):
        if (worst := fields.get(f"{kind}_error_over_allowed")) is not None:
            # The check of an imported model also names the parameter.
            details.append(f"{kind} {worst[0] if isinstance(worst, tuple) else worst:.2f} of the allowed")
    return f"{'agrees' if fields['agrees'] else 'DOES NOT AGREE'} ({', '.join(details)})"


def _line(name: str, row: dict[str, Fields]) -> str:
    parts = []
    for side, fields in row.items():
        if "error" in fields:
            parts.append(f"{side} FAILED: {fields['error']:.300}")
        elif side == "check":
            parts.append(_verdict(fields))
        else:
            rate = f" = {fields['tflops']:.0f} TFLOP/s" if "tflops" in fields else ""
            card = f" on {fields['card']}" if "card" in fields else ""
            parts.append(f"{side} {fields['ms']:.4g} ms{rate}{card}, built in {fields['build_s']:.0f} s")
    if all("ms" in row.get(side, ()) for side in ("ours", "pytorch")):
        parts.insert(0, f"ratio {row['pytorch']['ms'] / row['ours']['ms']:.2f}")
    return f"{name:<16}" + "; ".join(parts)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--no-peer", action="store_true", help="time gradkiln alone")
    parser.add_argument(
        "--check", nargs="*", choices=NAMES, metavar="NAME", help="check these against PyTorch, or all"
    )
    parser.add_argument("--deadline", type=float, default=900, help="seconds for the builds and the checks")
    parser.add_argument("--json", metavar="FILE", default=os.devnull, help="also write each row to this file")
    args = parser.parse_args()
    args.check = args.workload if args.check == [] else args.check or ()
    if not set(args.check) <= set(args.workload):
        parser.error("--check names a workload that --workload leaves out")
    return args


def main() -> None:
    args, failed = _arguments(), False
    share_the_cores("vulkan")
    # Without glslang this is an error, and not a figure from wgpu.
    os.environ.setdefault("GRADKILN_VULKAN_ROUTE", "spirv")
    sides = {
        name: ["ours", *["pytorch"] * (not args.no_peer), *["check"] * (name in args.check)]
        for name in args.workload
    }
    jobs = {(name, side): partial(_job, name, side) for name, own in sides.items() for side in own}
    results = side_by_side(jobs, args.deadline)
    with open(args.json, "w") as file:
        for name, own in sides.items():
            row = {side: fields for (_, side), fields in itertools.islice(results, len(own))}
            failed |= any("error" in each or each.get("agrees") is False for each in row.values())
            print(_line(name, row), flush=True)
            print(json.dumps({"workload": name} | row), file=file, flush=True)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
