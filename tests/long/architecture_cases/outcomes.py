"""All the cases by name, and what becomes of one."""

import importlib.util
import time
import traceback
import warnings
from typing import NamedTuple

import torch

import gradkiln as gk

from . import from_diffusers, from_transformers, image_libraries
from .comparison import DisagreementError, compare

# The largest come first, so that several processes end together.
CASES = from_diffusers.CASES | image_libraries.CASES | from_transformers.CASES


class Outcome(NamedTuple):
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
        return Outcome(*_kind_and_detail(name, device), time.perf_counter() - start)
