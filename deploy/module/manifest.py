"""A module's contents, to its manifest and back. Reading raises ValueError for what is malformed."""

from collections.abc import Callable
from typing import Any

from ...frontend.importers.torch_names import TorchNames
from ...ir.plan import ExecutionPlan
from ...ir.plan_codec import decode_plan, encode_plan
from .consistency import check_contents, require
from .contents import Condition, Contents, IdRange, Port, RunTimeSizes, Target, Variant, Weight
from .forms import FORMAT, MANIFEST, PLAN, VERSION, in_form
from .generation import Choice, Generation, Layout, Stage, StagePlan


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
    return in_form(encode_plan(plan, store), PLAN, "plan")


def decode(manifest: Any, load: Callable[[str], bytes]) -> Contents:
    fields = in_form(manifest, MANIFEST, "the manifest")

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
    check_contents(contents)
    return contents


def _decode_plan(plan: dict[str, Any], load: Callable[[str], bytes]) -> ExecutionPlan:
    require(all(b["bytes"] and b["bytes"] % 4 == 0 for b in plan["buffers"]), "a buffer is not whole words")
    return decode_plan(plan, load)
