"""What a checkpoint holds besides its tensors, as JSON in the file's metadata."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...ir.support.checks import real_number, whole_number
from ...ir.support.errors import DataError
from ...ir.support.limits import parse_json
from ..build.options import check_loss_scale
from ..optim.optimizer import Optimizer
from .stored_optimizer import as_fields, from_fields

# Version 2 has weights in a storage, or leaves some out. A file that does neither is of version 1.
VERSION = 2

_HEADER = "gradkiln"
_HEADER_CHECKSUM = "gradkiln_crc32"


@dataclass
class Header:
    """`checksums` has each tensor's CRC-32, once it is written.

    `pace` is the place in the schedule and in a group of accumulated batches, and `fit` that of a Learner.
    `left_out` has the storage and the CRC-32 of each frozen weight that the file lacks.
    """

    seed: int
    draws: int
    evaluation_draws: int
    checksums: dict[str, int]
    pace: dict[str, Any]
    steps: int = 0
    optimizer: Optimizer | None = None
    trained: list[str] = field(default_factory=list)
    multipliers: dict[str, float] = field(default_factory=dict)
    loss_scale: float | None = None
    good_steps: int = 0
    skipped_steps: int = 0
    fit: dict[str, Any] | None = None
    left_out: dict[str, tuple[str, int]] = field(default_factory=dict)
    version: int = 1


def metadata_of(header: Header | None) -> dict[str, str] | None:
    if header is None:
        return None
    fields = vars(header) | {"optimizer": header.optimizer and as_fields(header.optimizer)}
    if header.version == 1:
        del fields["left_out"]
    text = json.dumps({"version": header.version, **fields})
    return {_HEADER: text, _HEADER_CHECKSUM: str(zlib.crc32(text.encode()))}


def header_of(metadata: dict[str, str], path: Path | str) -> Header | None:
    if not {_HEADER, _HEADER_CHECKSUM} & metadata.keys():
        return None
    fields = parse_json(metadata[_HEADER])
    version = fields["version"]
    if version not in range(1, VERSION + 1):
        raise DataError(
            f"the checkpoint {path} has format version {version}, but this gradkiln reads up to {VERSION}"
        )
    if metadata.get(_HEADER_CHECKSUM) != str(zlib.crc32(metadata[_HEADER].encode())):
        raise ValueError("its header does not match its checksum")
    header = Header(**fields)
    header.optimizer = fields["optimizer"] and from_fields(fields["optimizer"])
    header.steps = whole_number(header.steps, "steps")
    header.good_steps = whole_number(header.good_steps, "good_steps")
    header.skipped_steps = whole_number(header.skipped_steps, "skipped_steps")
    header.loss_scale = None if header.loss_scale is None else check_loss_scale(header.loss_scale)
    header.checksums, header.trained = dict(header.checksums), list(map(str, header.trained))
    header.left_out = {
        name: (str(kind), whole_number(crc, name)) for name, (kind, crc) in header.left_out.items()
    }
    header.multipliers = {name: real_number(factor, name) for name, factor in header.multipliers.items()}
    counts = {key: whole_number(header.pace[key], key) for key in ("position", "updates", "pending")}
    header.pace = counts | {"weight": real_number(header.pace["weight"], "weight")}
    for counter in (header.seed, header.draws, header.evaluation_draws):
        whole_number(counter, "a random counter", -(2**31))
    return header
