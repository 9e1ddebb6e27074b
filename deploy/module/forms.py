"""Every field of a module's manifest, named here so that no change elsewhere can alter the format.

A reader skips fields that it does not know, so one may be added only if a module runs rightly without it.
Any other change, to the fields or to how a runtime calls a kernel, makes a new version. Version 2 adds
`tensor_maps`, and version 3 `run_time`, the weights' `storage` and `generation`.
"""

import re
from typing import Any

from ...ir.state.storage import STORAGES
from .formulas import NUMBERS, OPERATORS

FORMAT = "gradkiln-module"
VERSION = 3

_COUNT, _POSITIVE, _WORD = range(2**48), range(1, 2**31), range(-(2**31), 2**31)

# A dict is a record, a list is a list of its one element, and a tuple gives alternatives.
_PORT = {
    "name": (str, None),
    "dtype": re.compile("float32|int32|bool|int64|u?int8|u?int16"),
    "shape": [(_POSITIVE, str)],
    "batch_axis": (_COUNT, None),
}
_TENSOR_MAP = {
    "parameter": _COUNT,
    "offset": _COUNT,
    "shape": [_POSITIVE],
    "strides": [_COUNT],
    "box": [range(1, 257)],
}
PLAN = {
    "arenas": [_COUNT],
    "buffers": [{"slot": (str, None), "arena": _COUNT, "offset": _COUNT, "bytes": _COUNT}],
    "constants": [{"buffer": _COUNT, "data": str}],
    "binaries": [str],
    "kernels": [
        {
            "name": re.compile("[A-Za-z_][A-Za-z0-9_]*"),
            "binary": _COUNT,
            "blocks": _POSITIVE,
            "threads": _POSITIVE,
            "arguments": [_COUNT],
            "dynamic_shared_bytes": _COUNT,
            "tensor_maps": [_TENSOR_MAP],
        }
    ],
    "dispatches": [{"kernel": _COUNT, "operands": [_COUNT], "writes": [_COUNT]}],
}
_FORMULA = [(NUMBERS, re.compile("|".join([r"\$[0-9]{1,4}", *map(re.escape, OPERATORS)])))]
_RUN_TIME = {
    "names": [str],
    "outputs": [[_FORMULA]],
    "id_limits": [{"low": _FORMULA, "high": _FORMULA}],
    "conditions": [{"margin": _FORMULA, "need": str}],
}
_VARIANT = {
    "sizes": [{"name": str, "value": _POSITIVE}],
    "inputs": [[_POSITIVE]],
    "outputs": [[_POSITIVE]],
    "ids": [{"input": _COUNT, "what": str, "low": _WORD, "high": _WORD, "ignore": (_WORD, None)}],
    "plan": PLAN,
    # One record, or none for a plan of exact sizes.
    "run_time": [_RUN_TIME],
}
_GENERATION = {
    **dict.fromkeys(("batch", "capacity", "vocabulary"), _POSITIVE),
    "stages": [{"kind": str, "length": _COUNT, "plan": PLAN, "faults": [str]}],
    "state": [{"name": str, "bytes": range(4, 2**48, 4)}],
    "rows": [{"input": str, "axis": (_COUNT, None)}],
    "defaults": {
        **dict.fromkeys(("temperature", "top_p", "penalty"), float),
        "top_k": _COUNT,
        "stop": [_COUNT],
        "bans": [{"token": _COUNT, "count": _POSITIVE}],
    },
}
MANIFEST = {
    "target": {
        "backend": re.compile("cpu|cuda|vulkan|metal"),
        "arch": re.compile("[a-z0-9_-]{1,32}"),
        "system": re.compile("[A-Za-z]{0,32}"),
        "shared_bytes": _COUNT,
        "max_grid": range(1, 2**48),
        "max_iterations": _COUNT,
    },
    "precision": re.compile("[a-z0-9]{1,8}"),
    "inputs": [_PORT | {"name": str}],
    "outputs": [_PORT],
    "weights": [
        {"name": str, "shape": [_POSITIVE], "state": bool, "storage": (re.compile("|".join(STORAGES)), None)}
    ],
    "variants": [_VARIANT],
    "batch": (str, None),
    "interactions": [{"size": str, "reason": str}],
    "folding": PLAN,
    "folded": [_COUNT],
    "seed": _WORD,
    "draws": _WORD,
    "faults": [str],
    "unused_inputs": [str],
    "unused_weights": [str],
    # One record, or none.
    "torch_names": [
        {
            "linear": [str],
            "aliases": [{"name": str, "weight": str}],
            "fixed": [{"name": str, "digest": (_COUNT, None)}],
        }
    ],
    # One record, or none.
    "generation": [_GENERATION],
}
# What a field is where an earlier version lacks it.
_DEFAULTS: dict[str, Any] = {
    "tensor_maps": [],
    "torch_names": [],
    "run_time": [],
    "storage": None,
    "generation": [],
}


def in_form(value: Any, form: Any, where: str) -> Any:
    """`value` with just the fields of `form`, and with tuples for lists."""
    if isinstance(form, dict) and isinstance(value, dict):
        return {
            name: in_form(value.get(name, _DEFAULTS.get(name, ...)), part, name)
            for name, part in form.items()
        }
    if isinstance(form, list) and isinstance(value, list | tuple):
        return tuple([in_form(each, form[0], where) for each in value])
    if not _fits(value, form):
        raise ValueError(f"its field {where!r} is missing or malformed")
    return value


def _fits(value: Any, form: Any) -> bool:
    if isinstance(form, range):
        return type(value) is int and value in form
    if isinstance(form, tuple):
        return any(_fits(value, each) for each in form)
    if isinstance(form, re.Pattern):
        return isinstance(value, str) and bool(form.fullmatch(value))
    return value is None if form is None else type(value) is form
