"""Train a model from a configuration file, and resume if it was interrupted."""

import argparse
import dataclasses
import logging
import math
import sys
from pathlib import Path
from typing import Any

from ..frontend.analysis import graph_info
from ..ir.dtypes import is_integer
from ..ir.support.files import as_path
from ..train.distributed import job
from ..train.distributed.relaunch import own_device
from ..train.learner.config import TrainingConfig
from ..train.learner.history import EpochRecord
from ..train.learner.learner import Learner
from ..train.metrics import classification
from . import text
from .data_files import load_data
from .model import add_model_argument, add_tuning_argument, load_for_training

EXAMPLES = """\
gradkiln train mnist --config train.toml --data fashion-mnist/
gradkiln train model.py:make_graph --config train.json --data data.npz --out runs/first --metric accuracy"""

METRICS = {
    metric().name: metric
    for metric in (
        classification.AccuracyMetric,
        classification.TopKAccuracyMetric,
        classification.PerplexityMetric,
        classification.PrecisionMetric,
        classification.RecallMetric,
        classification.F1Metric,
    )
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_tuning_argument(parser)
    add = parser.add_argument
    add(
        "--config",
        type=as_path,
        metavar="FILE",
        help="a TrainingConfig in JSON or TOML (default: its defaults)",
    )
    add(
        "--data",
        type=as_path,
        metavar="PATH",
        required=True,
        help="an .npz file, or a folder of MNIST-format files",
    )
    add(
        "--out",
        type=as_path,
        metavar="FOLDER",
        default=Path("artifacts"),
        help="for checkpoints and logs (default: artifacts)",
    )
    add("--new-data", action="store_true", help="goes on in a folder whose fit had other data")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--device", help="replaces the configuration's device_config")
    where(
        "--devices", type=_names, metavar="A,B", help="trains on all of them, as in cuda:0,cuda:1 or cpu,cpu"
    )
    add("--metric", action="append", default=[], choices=METRICS, help="of the second output; may repeat")
    add("--seed", type=int, default=0, help="of the weights, the random operators, the split and the order")
    add("--data-input", default="x", metavar="NAME", help="the input for the images or x (default: x)")
    add("--label-input", default="labels", metavar="NAME", help="the input for labels (default: labels)")
    text.add_json_argument(parser)


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected names with commas between them, but got {text!r}")
    return names


def run(arguments: argparse.Namespace) -> None:
    config = TrainingConfig.load(arguments.config) if arguments.config else TrainingConfig()
    if device := own_device(arguments.devices) if arguments.devices else arguments.device:
        config = dataclasses.replace(config, device_config=device)
    labels = arguments.label_input
    graph = load_for_training(arguments.model, bool(arguments.metric), labels)
    inputs = graph_info.inputs_needed(graph, range(len(graph_info.output_tensors(graph))), True)
    integers = [name for name in inputs if is_integer(graph.inputs[name].dtype)]
    train, valid = load_data(arguments.data, inputs, labels, arguments.data_input, integers)
    learner = Learner.from_config(
        graph,
        config,
        [METRICS[name](target=labels) for name in arguments.metric],
        arguments.out,
        seed=arguments.seed,
        tuning=arguments.tuning,
        data_input=arguments.data_input,
        label_input=labels,
    )
    log, handler = logging.getLogger("gradkiln.fit"), logging.StreamHandler(sys.stderr)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with learner.session():
            learner.fit(train, valid, new_data=arguments.new_data)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    if not job.current().leads:
        return
    if arguments.json:
        text.print_json(folder=str(arguments.out), epochs=list(map(_plain, learner.history())))
    else:
        print(learner.summary())


def _plain(record: EpochRecord) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those become null."""
    splits = {"train": record.train, "valid": record.valid}
    return dataclasses.asdict(record) | {
        split: {name: value if math.isfinite(value) else None for name, value in values.items()}
        for split, values in splits.items()
    }
