"""Measure other settings for a model's kernels, and record those that make its step faster."""

import argparse
import dataclasses
import sys
import time

from ..tools.tune.entry import parse_budget, run_tuner
from . import text
from .model import add_model_arguments, add_tuning_argument, model_of

EXAMPLES = """\
gradkiln tune mnist --device cuda --budget 60s
gradkiln tune model.py:build --optimizer adamw --size batch=64 --budget 5m
gradkiln tune model.py:build --inference --tuning records.jsonl --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--budget", default="60s", help="for the whole run, such as 90s or 2m (default: 60s)")
    add_tuning_argument(parser, "the records to add to (default: those builds read)")
    text.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    started, budget = time.monotonic(), parse_budget(arguments.budget)
    graph, training, sizes, keywords = model_of(arguments)

    def say(line: str) -> None:
        print(f"[{time.monotonic() - started:5.1f} s] {line}", file=sys.stderr)

    report = run_tuner(graph, budget, started, training, sizes, keywords, say)
    if arguments.json:
        text.print_json(speedup=report.speedup, **dataclasses.asdict(report))
    else:
        print(report)
    if report.interrupted:
        raise KeyboardInterrupt
