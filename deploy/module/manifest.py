"""A module's manifest. Its forms name every field, so that no change elsewhere can alter it.

A reader skips fields that it does not know, so one may be added only if a module runs rightly without it.
Any other change, to the fields or to how a runtime calls a kernel, makes a new version. Version 2 adds
`tensor_maps`, and version 3 `run_time`, the weights' `storage` and `generation`.
Reading raises ValueError for what is malformed.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ...frontend.importers.torch_names import TorchNames
from ...ir.plan import Buffer, ExecutionPlan, TensorMap
from ...ir.plan_codec import decode_plan, encode_plan
from ...ir.state.storage import CODE_BITS, STORAGES
from .contents import Condition, Contents, IdRange, Port, RunTimeSizes, Target, Variant, Weight
from .formulas import NUMBERS, OPERATORS, is_well_formed
from .generation import Choice, Generation, Layout, Stage, StagePlan

FORMAT = "gradkiln-module"
VERSION = 3

MOST_AXES = 64
MOST_MAP_AXES = 5
MOST_ELEMENTS = 2**31 - 1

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
_PLAN = {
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
    "plan": _PLAN,
    # One record, or none for a plan of exact sizes.
    "run_time": [_RUN_TIME],
}
_GENERATION = {
    **dict.fromkeys(("batch", "capacity", "vocabulary"), _POSITIVE),
    "stages": [{"kind": str, "length": _COUNT, "plan": _PLAN, "faults": [str]}],
    "state": [{"name": str, "bytes": range(4, 2**48, 4)}],
    "rows": [{"input": str, "axis": (_COUNT, None)}],
    "defaults": {
        **dict.fromkeys(("temperature", "top_p", "penalty"), float),
        "top_k": _COUNT,
        "stop": [_COUNT],
        "bans": [{"token": _COUNT, "count": _POSITIVE}],
    },
}
_MANIFEST = {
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
    "folding": _PLAN,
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


def encode(contents: Contents, store: Callable[[bytes], str]) -> dict[str, Any]:
    """`store` keeps a blob, and gives its name."""

    def variant(each: Variant) -> dict[str, Any]:
        return {
            "sizes": [{"name": name, "value": value} for name, value in each.sizes.items()],
            "inputs": each.inputs,
            "outputs": each.outputs,
            "ids": [limits._asdict() for limits in each.ids],
            "plan": _encode_plan(each.plan, store),
            "run_time": [_encode_run_time(each.run_time)] if each.run_time.names else [],
        }

    return {
        "format": FORMAT,
        "version": VERSION,
        "target": contents.target._asdict(),
        "precision": contents.precision,
        "inputs": [port._asdict() for port in contents.inputs],
        "outputs": [port._asdict() for port in contents.outputs],
        "weights": [weight._asdict() for weight in contents.weights],
        "variants": list(map(variant, contents.variants)),
        "batch": contents.batch,
        "interactions": [{"size": size, "reason": why} for size, why in contents.interactions.items()],
        "folding": _encode_plan(contents.folding, store),
        "folded": contents.folded,
        "seed": contents.seed,
        "draws": contents.draws,
        "faults": contents.faults,
        "unused_inputs": contents.unused_inputs,
        "unused_weights": contents.unused_weights,
        "torch_names": [_encode_names(contents.torch_names)] if contents.torch_names else [],
        "generation": [_encode_generation(contents.generation, store)] if contents.generation else [],
    }


def _encode_generation(generation: Generation, store: Callable[[bytes], str]) -> dict[str, Any]:
    layout, plans = generation
    bans = [{"token": token, "count": count} for token, count in layout.defaults.bans]
    return layout._asdict() | {
        "stages": [
            stage._asdict() | {"plan": _encode_plan(plan, store), "faults": faults}
            for stage, (plan, faults) in plans.items()
        ],
        "state": [{"name": name, "bytes": nbytes} for name, nbytes in layout.state.items()],
        "rows": [{"input": name, "axis": axis} for name, axis in layout.rows.items()],
        "defaults": layout.defaults._asdict() | {"bans": bans},
    }


def _decode_generation(fields: dict[str, Any], load: Callable[[str], bytes]) -> Generation:
    plans = {
        Stage(each["kind"], each["length"]): StagePlan(_decode_plan(each["plan"], load), each["faults"])
        for each in fields["stages"]
    }
    bans = tuple((each["token"], each["count"]) for each in fields["defaults"]["bans"])
    fields |= {
        "stages": tuple(plans),
        "state": {each["name"]: each["bytes"] for each in fields["state"]},
        "rows": {each["input"]: each["axis"] for each in fields["rows"]},
        "defaults": Choice(**fields["defaults"] | {"bans": bans}),
    }
    return Generation(Layout(**fields), plans)


def _encode_run_time(run_time: RunTimeSizes) -> dict[str, Any]:
    return {
        "names": run_time.names,
        "outputs": run_time.outputs,
        "id_limits": [{"low": low, "high": high} for low, high in run_time.id_limits],
        "conditions": [condition._asdict() for condition in run_time.conditions],
    }


def _decode_run_time(fields: dict[str, Any]) -> RunTimeSizes:
    id_limits = tuple((each["low"], each["high"]) for each in fields["id_limits"])
    conditions = tuple(Condition(**each) for each in fields["conditions"])
    return RunTimeSizes(fields["names"], fields["outputs"], id_limits, conditions)


def _encode_names(names: TorchNames) -> dict[str, Any]:
    return {
        "linear": names.linear,
        "aliases": [{"name": name, "weight": weight} for name, weight in names.aliases.items()],
        "fixed": [{"name": name, "digest": digest} for name, digest in names.fixed.items()],
    }


def _decode_names(names: dict[str, Any]) -> TorchNames:
    aliases = {each["name"]: each["weight"] for each in names["aliases"]}
    return TorchNames(names["linear"], aliases, {each["name"]: each["digest"] for each in names["fixed"]})


def _encode_plan(plan: ExecutionPlan, store: Callable[[bytes], str]) -> Any:
    return _read(encode_plan(plan, store), _PLAN, "plan")


def decode(manifest: Any, load: Callable[[str], bytes]) -> Contents:
    fields = _read(manifest, _MANIFEST, "the manifest")

    def variant(each: dict[str, Any]) -> Variant:
        sizes = {size["name"]: size["value"] for size in each["sizes"]}
        ids = tuple(IdRange(**limits) for limits in each["ids"])
        run_time = next(map(_decode_run_time, each["run_time"]), RunTimeSizes())
        return Variant(
            sizes, each["inputs"], each["outputs"], ids, _decode_plan(each["plan"], load), run_time
        )

    fields |= {
        "target": Target(**fields["target"]),
        "inputs": tuple(Port(**port) for port in fields["inputs"]),
        "outputs": tuple(Port(**port) for port in fields["outputs"]),
        "weights": tuple(Weight(**weight) for weight in fields["weights"]),
        "variants": tuple(map(variant, fields["variants"])),
        "interactions": {each["size"]: each["reason"] for each in fields["interactions"]},
        "folding": _decode_plan(fields["folding"], load),
        "torch_names": next(map(_decode_names, fields["torch_names"]), None),
        "generation": next((_decode_generation(each, load) for each in fields["generation"]), None),
    }
    contents = Contents(**fields)
    _check(contents)
    return contents


def _decode_plan(plan: dict[str, Any], load: Callable[[str], bytes]) -> ExecutionPlan:
    _require(all(b["bytes"] and b["bytes"] % 4 == 0 for b in plan["buffers"]), "a buffer is not whole words")
    return decode_plan(plan, load)


def _read(value: Any, form: Any, where: str) -> Any:
    """`value` with just the fields of `form`, and with tuples for lists."""
    if isinstance(form, dict) and isinstance(value, dict):
        return {
            name: _read(value.get(name, _DEFAULTS.get(name, ...)), part, name) for name, part in form.items()
        }
    if isinstance(form, list) and isinstance(value, list | tuple):
        return tuple([_read(each, form[0], where) for each in value])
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


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check(contents: Contents) -> None:
    """That the parts agree with each other. What a kernel does with its memory cannot be checked."""
    variants = contents.variants
    _require(variants and (contents.outputs or contents.generation), "it has no plan or no output")
    shapes = [weight.shape for weight in contents.weights]
    shapes += [shape for variant in variants for shape in (*variant.inputs, *variant.outputs)]
    fit = (len(shape) <= MOST_AXES and math.prod(shape) <= MOST_ELEMENTS for shape in shapes)
    _require(all(fit), f"a tensor has more than {MOST_AXES} axes or {MOST_ELEMENTS:,} elements")
    _require(
        all(len(each.shape) > 1 for each in contents.weights if each.storage in CODE_BITS),
        "a vector has codes",
    )
    for named in (contents.inputs, contents.weights):
        _require(len({each.name for each in named}) == len(named), "a name is repeated")
    batched = any(port.batch_axis is not None for port in contents.inputs)
    is_its_axis = (
        port.batch_axis is None or port.shape[port.batch_axis :][:1] == (contents.batch,)
        for port in contents.inputs
    )
    _require(
        batched == (contents.batch is not None) and all(is_its_axis), "its inputs disagree about the batch"
    )
    lasting = contents.lasting_slots()
    _check_plan(contents.folding, lasting)
    if contents.generation:
        is_whole = contents.generation.layout.is_whole([port.name for port in contents.inputs])
        _require(is_whole and len(variants) == 1, "its generator's parts do not fit each other")
        for plan, _ in contents.generation.plans.values():
            _check_plan(plan, lasting)
    for variant in variants:
        _require(variant.sizes.keys() == variants[0].sizes.keys(), "its plans have different named sizes")
        rows = None if contents.batch is None else variant.sizes.get(contents.batch)
        for ports, given in ((contents.inputs, variant.inputs), (contents.outputs, variant.outputs)):
            _require(len(ports) == len(given), "a plan has the wrong number of inputs or outputs")
            for port, shape in zip(ports, given, strict=True):
                _check_port(port, shape, rows)
        _require(all(each.input < len(contents.inputs) for each in variant.ids), "ids belong to no input")
        _check_plan(variant.plan, lasting | contents.port_slots(variant))
        if variant.run_time.names:
            _check_run_time(contents, variant)


def _check_run_time(contents: Contents, variant: Variant) -> None:
    """An output's formulas are held against its memory at each run's sizes."""
    names, outputs, id_limits, conditions = variant.run_time
    axes = {
        (declared, size)
        for port, shape in zip(contents.inputs, variant.inputs, strict=True)
        for declared, size in zip(port.shape, shape, strict=True)
        if declared in names
    }
    bounds = {(name, variant.sizes.get(name)) for name in names}
    _require(
        axes == bounds and len(bounds) == len(names) and contents.batch not in names,
        "a plan's bounds are not those of its inputs",
    )
    _require(
        list(map(len, outputs)) == list(map(len, variant.outputs)) and len(id_limits) == len(variant.ids),
        "a plan has the wrong number of formulas",
    )
    formulas = [*itertools.chain(*outputs, *id_limits), *(condition.margin for condition in conditions)]
    _require(all(is_well_formed(formula, len(names)) for formula in formulas), "a formula is malformed")


def _check_port(port: Port, shape: tuple[int, ...], rows: int | None) -> None:
    fits = len(shape) == len(port.shape) and all(
        isinstance(declared, str) or declared == size
        for declared, size in zip(port.shape, shape, strict=True)
    )
    if fits and port.batch_axis is not None:
        fits = rows is not None and port.batch_axis < len(shape) and shape[port.batch_axis] % rows == 0
    _require(fits, "a plan has the wrong shape for an input or output")


def _check_plan(plan: ExecutionPlan, slots: Mapping[str, int]) -> None:
    for buffer in plan.buffers:
        if buffer.slot is not None:
            room = slots.get(buffer.slot, 0)
        else:
            room = plan.arenas[buffer.arena] if buffer.arena < len(plan.arenas) else 0
        _require(buffer.offset + buffer.type.nbytes <= room, "a buffer lies outside its memory")
    for index, data in plan.constants.items():
        fits = index < len(plan.buffers) and len(data) <= plan.buffers[index].type.nbytes
        _require(fits, "a constant does not fit its buffer")
    _require(all(code.binary < len(plan.binaries) for code in plan.kernels), "a kernel has no code")
    for dispatch in plan.dispatches:
        _require(dispatch.kernel < len(plan.kernels), "a dispatch has no kernel")
        arguments = plan.kernels[dispatch.kernel].arguments
        _require(
            all(index < len(plan.buffers) for index in dispatch.operands)
            and all(argument < len(dispatch.operands) for argument in arguments),
            "a dispatch has an operand that does not exist",
        )
        for each in plan.kernels[dispatch.kernel].tensor_maps:
            _require(each.parameter < len(arguments), "a tensor map has no operand")
            _check_tensor_map(each, plan.buffers[dispatch.operands[arguments[each.parameter]]])


def _check_tensor_map(map: TensorMap, buffer: Buffer) -> None:
    rank = len(map.shape)
    _require(
        2 <= rank <= MOST_MAP_AXES and len(map.box) == rank == len(map.strides) + 1,
        "a tensor map is malformed",
    )
    _require(map.offset < buffer.type.nbytes, "a tensor map lies outside its buffer")
