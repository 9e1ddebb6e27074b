"""All the cases by name, and what becomes of one."""

import importlib.util
import re
import time
import traceback
import warnings
from typing import NamedTuple

import torch

import gradkiln as gk

from . import from_diffusers, from_transformers, image_libraries
from .comparison import DisagreementError, compare

_ALL = from_diffusers.CASES | image_libraries.CASES | from_transformers.CASES
_SLOW = re.compile(
    "maxvit|mobilenet|swin|segformer|repvit|efficientvit|coat|conditional|wav|hubert", re.IGNORECASE
)
# The slowest come first, so that several processes end together.
CASES = dict(sorted(_ALL.items(), key=lambda item: not _SLOW.search(item[0])))


class Outcome(NamedTuple):
    name: str
    kind: str
    detail: str
    seconds: float


def _kind_and_detail(name: str, device: str | None) -> tuple[str, str]:
    case = CASES[name]
    if importlib.util.find_spec(case.library) is None:
        return "skipped", f"{case.library} is not installed"
    try:
        return "agrees", f"within {compare(case, device):.0e}"
    except DisagreementError as error:
        return "disagrees", str(error)
    except gk.GraphError as error:
        return "refused", str(error)
    except Exception:
        return "fails", traceback.format_exc(limit=-3)


def outcome_of(name: str, device: str | None) -> Outcome:
    torch.set_num_threads(1)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        return Outcome(name, *_kind_and_detail(name, device), time.perf_counter() - start)
