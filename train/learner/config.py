"""TrainingConfig: a whole fit's settings as plain data, to keep in a JSON or TOML file."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...ir.state.precision import PRECISIONS
from ...ir.support.checks import check_name, real_number, whole_number
from ...ir.support.errors import DataError, GradkilnError, InputError
from ...ir.support.files import PathLike, as_path, file_errors, replacing
from ..build.options import check_loss_scale
from ..optim.optimizer import Optimizer, check_reduction
from ..optim.schedules import Schedule, check_schedule, is_pure
from . import config_file, schedule_text

VERSION = 1

_PRECISIONS = ("none", *(name for name in PRECISIONS if name != "fp32"))
_PRECISION_ALIASES = {"fp32": "none", "float32": "none", "bfloat16": "bf16", "float16": "fp16"}

_Reader = Callable[[Any, str], Any]


def _whole(least: int) -> _Reader:
    return lambda value, name: whole_number(config_file.as_number(value), name, least)


def _real(below: float = math.inf) -> _Reader:
    return lambda value, name: real_number(config_file.as_number(value), name, below)


def _positive(value: Any, name: str) -> float:
    number = config_file.as_number(value)
    if isinstance(number, int | float) and number <= 0:
        raise InputError(f"{name} must be above 0, but got {value!r}")
    return real_number(number, name)


def _optional(read: _Reader) -> _Reader:
    return lambda value, name: None if config_file.means_none(value) else read(value, name)


def _truth(value: Any, name: str) -> bool:
    truth = config_file.as_truth(value)
    if truth not in (True, False):
        raise InputError(f"{name} must be true or false, but got {value!r}")
    return bool(truth)


def _device(value: Any, name: str) -> str:
    device = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(r"auto|cpu|(cuda|vulkan|metal)(:\d+)?", device):
        raise InputError(f"{name} must be auto, cuda, cuda:1, vulkan, metal or cpu, but got {value!r}")
    return device


def _precision(value: Any, name: str) -> str:
    mode = "none" if config_file.means_none(value) else str(value).strip().lower()
    mode = _PRECISION_ALIASES.get(mode, mode)
    if mode not in _PRECISIONS:
        raise InputError(f"{name} must be one of {', '.join(_PRECISIONS)}, but got {value!r}")
    return mode


def _scheduler(value: Any, name: str) -> Schedule | str:
    try:
        text = schedule_text.from_table(value) if isinstance(value, Mapping) else value
        if not isinstance(text, str):
            return check_schedule(value)
        schedule_text.parse(text, schedule_text.ANY_LENGTH)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return text.strip().lower()


_READERS: dict[str, _Reader] = {
    "device_config": _device,
    "learning_rate": _real(),
    "batch_size": _whole(1),
    "epochs": _whole(0),
    "weight_decay": _real(),
    "grad_clip": _optional(_positive),
    "beta1": _real(1),
    "beta2": _real(1),
    "eps": _real(),
    "scheduler": _optional(_scheduler),
    "track_metrics": _truth,
    "log_interval": _whole(0),
    "validation_split": _optional(_real(1)),
    "early_stopping_patience": _optional(_whole(1)),
    "use_gradient_checkpointing": _truth,
    "checkpoint_segment_size": _whole(1),
    "mixed_precision": _precision,
    "loss_scale": lambda value, _: check_loss_scale(config_file.as_number(value)),
    "reduction": _optional(lambda value, _: check_reduction(str(value).strip().lower())),
}


@dataclass(frozen=True, eq=False)
class TrainingConfig:
    """For `Learner.from_config`, which trains with AdamW. Each `with` method returns a new config.

    `scheduler` is a schedule or its text. Text that names no `steps`, such as "cosine", spans the whole fit.
    """

    device_config: str = "auto"
    learning_rate: float = 1e-4
    batch_size: int = 32
    epochs: int = 10
    weight_decay: float = 0.01
    grad_clip: float | None = 1.0
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    scheduler: Schedule | str | None = None
    track_metrics: bool = True
    log_interval: int = 10
    validation_split: float | None = 0.2
    early_stopping_patience: int | None = 5
    use_gradient_checkpointing: bool = False
    checkpoint_segment_size: int = 2
    mixed_precision: str = "none"
    loss_scale: float = 1.0
    reduction: str | None = None

    def __post_init__(self) -> None:
        for name, read in _READERS.items():
            object.__setattr__(self, name, read(getattr(self, name), name))

    def _plain(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _READERS}
        if callable(self.scheduler) and is_pure(self.scheduler):
            values["scheduler"] = repr(self.scheduler).lower()
        return values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrainingConfig) and self._plain() == other._plain()

    def __hash__(self) -> int:
        return hash(tuple(self._plain().values()))

    def with_scheduler(self, scheduler: Schedule | str | None) -> "TrainingConfig":
        return dataclasses.replace(self, scheduler=scheduler)

    def without_metrics(self) -> "TrainingConfig":
        return dataclasses.replace(self, track_metrics=False)

    def with_validation_split(self, share: float | None) -> "TrainingConfig":
        return dataclasses.replace(self, validation_split=share)

    def with_early_stopping(self, patience: int = 5) -> "TrainingConfig":
        return dataclasses.replace(self, early_stopping_patience=patience)

    def without_early_stopping(self) -> "TrainingConfig":
        return dataclasses.replace(self, early_stopping_patience=None)

    def with_gradient_checkpointing(self, segment_size: int | None = None) -> "TrainingConfig":
        size = self.checkpoint_segment_size if segment_size is None else segment_size
        return dataclasses.replace(self, use_gradient_checkpointing=True, checkpoint_segment_size=size)

    def without_gradient_checkpointing(self) -> "TrainingConfig":
        return dataclasses.replace(self, use_gradient_checkpointing=False)

    def with_fp16(self) -> "TrainingConfig":
        return self.with_mixed_precision("fp16", 128.0)

    def with_bf16(self) -> "TrainingConfig":
        return self.with_mixed_precision("bf16", 1.0)

    def with_mixed_precision(self, mode: str, loss_scale: float = 1.0) -> "TrainingConfig":
        return dataclasses.replace(self, mixed_precision=mode, loss_scale=loss_scale)

    def without_mixed_precision(self) -> "TrainingConfig":
        return self.with_mixed_precision("none", 1.0)

    def _stored(self) -> dict[str, Any]:
        values = self._plain()
        if callable(values["scheduler"]):
            raise InputError("a file cannot hold a scheduler of your own: use those of gk.schedules")
        if self.reduction is None:
            del values["reduction"]
        return {"version": VERSION, **values}

    def to_json(self) -> str:
        return json.dumps(self._stored(), indent=2) + "\n"

    def to_toml(self) -> str:
        """TOML has no null, so `false` stands for None."""
        pairs = ((name, False if value is None else value) for name, value in self._stored().items())
        return "".join(f"{name} = {json.dumps(value)}\n" for name, value in pairs)

    @staticmethod
    def from_json(text: str | bytes) -> "TrainingConfig":
        return _from_text(text, "JSON", "the text")

    @staticmethod
    def from_toml(text: str | bytes) -> "TrainingConfig":
        return _from_text(text, "TOML", "the text")

    def save(self, path: PathLike) -> None:
        """As JSON if the name ends in .json, and as TOML otherwise."""
        text = self.to_json() if as_path(path).suffix.lower() == ".json" else self.to_toml()
        with file_errors(f"cannot write {path}"), replacing(as_path(path)) as file:
            file.write(text.encode())

    @staticmethod
    def load(path: PathLike) -> "TrainingConfig":
        """A JSON or TOML file. A field that it leaves out has its default."""
        with file_errors(f"cannot read {path}"), open(as_path(path), "rb") as file:
            raw = file.read(config_file.MOST_BYTES + 1)
        try:
            text = config_file.decode(raw)
            is_json = as_path(path).suffix.lower() == ".json" or text.lstrip().startswith("{")
            return _from_text(text, "JSON" if is_json else "TOML", "it")
        except GradkilnError as error:
            raise type(error)(f"{path}: {error}") from None


def _from_text(text: str | bytes, kind: str, source: str) -> TrainingConfig:
    if not isinstance(text, str | bytes):
        raise InputError(f"{kind} text is needed, but got {type(text).__name__}; for a file, use load")
    values = config_file.settings(config_file.parse(config_file.decode(text), kind, source).items())
    version = config_file.as_number(values.pop("version", VERSION))
    if version != VERSION:
        raise DataError(f"{source} has format version {version!r}, but this gradkiln reads {VERSION}")
    for name in values:
        check_name(name, _READERS, "setting")
    return TrainingConfig(**values)


def optimizer_of(config: TrainingConfig) -> Optimizer:
    adamw = Optimizer.adamw(config.learning_rate, config.beta1, config.beta2, config.eps, config.weight_decay)
    return adamw.with_grad_clip(config.grad_clip)


def keywords_of(config: TrainingConfig) -> dict[str, Any]:
    """For the build. Those that the config leaves at their defaults are left out."""
    keywords: dict[str, Any] = {}
    if config.device_config != "auto":
        keywords["device"] = config.device_config
    if config.use_gradient_checkpointing:
        keywords["recompute"] = config.checkpoint_segment_size
    if config.mixed_precision != "none":
        keywords["precision"] = config.mixed_precision
    if config.mixed_precision == "fp16" or config.loss_scale != 1:
        keywords["loss_scale"] = config.loss_scale
    if config.reduction:
        keywords["reduction"] = config.reduction
    return keywords
