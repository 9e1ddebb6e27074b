"""Whether the parts of a module agree with each other. A ValueError says where they do not."""

import itertools
import math
from collections.abc import Mapping

from ...ir.plan import Buffer, ExecutionPlan, TensorMap
from ...ir.state.storage import CODE_BITS
from .contents import Contents, Port, Variant
from .formulas import is_well_formed

MOST_AXES = 64
MOST_MAP_AXES = 5
MOST_ELEMENTS = 2**31 - 1


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def check_contents(contents: Contents) -> None:
    """What a kernel does with its memory cannot be checked."""
    variants = contents.variants
    require(variants and (contents.outputs or contents.generation), "it has no plan or no output")
    shapes = [weight.shape for weight in contents.weights]
    shapes += [shape for variant in variants for shape in (*variant.inputs, *variant.outputs)]
    fit = (len(shape) <= MOST_AXES and math.prod(shape) <= MOST_ELEMENTS for shape in shapes)
    require(all(fit), f"a tensor has more than {MOST_AXES} axes or {MOST_ELEMENTS:,} elements")
    require(
        all(len(each.shape) > 1 for each in contents.weights if each.storage in CODE_BITS),
        "a vector has codes",
    )
    for named in (contents.inputs, contents.weights):
        require(len({each.name for each in named}) == len(named), "a name is repeated")
    batched = any(port.batch_axis is not None for port in contents.inputs)
    is_its_axis = (
        port.batch_axis is None or port.shape[port.batch_axis :][:1] == (contents.batch,)
        for port in contents.inputs
    )
    require(
        batched == (contents.batch is not None) and all(is_its_axis), "its inputs disagree about the batch"
    )
    lasting = contents.lasting_slots()
    _check_plan(contents.folding, lasting)
    if contents.generation:
        is_whole = contents.generation.layout.is_whole([port.name for port in contents.inputs])
        require(is_whole and len(variants) == 1, "its generator's parts do not fit each other")
        for plan, _ in contents.generation.plans.values():
            _check_plan(plan, lasting)
    for variant in variants:
        require(variant.sizes.keys() == variants[0].sizes.keys(), "its plans have different named sizes")
        rows = None if contents.batch is None else variant.sizes.get(contents.batch)
        for ports, given in ((contents.inputs, variant.inputs), (contents.outputs, variant.outputs)):
            require(len(ports) == len(given), "a plan has the wrong number of inputs or outputs")
            for port, shape in zip(ports, given, strict=True):
                _check_port(port, shape, rows)
        require(all(each.input < len(contents.inputs) for each in variant.ids), "ids belong to no input")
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
    require(
        axes == bounds and len(bounds) == len(names) and contents.batch not in names,
        "a plan's bounds are not those of its inputs",
    )
    require(
        list(map(len, outputs)) == list(map(len, variant.outputs)) and len(id_limits) == len(variant.ids),
        "a plan has the wrong number of formulas",
    )
    formulas = [*itertools.chain(*outputs, *id_limits), *(condition.margin for condition in conditions)]
    require(all(is_well_formed(formula, len(names)) for formula in formulas), "a formula is malformed")


def _check_port(port: Port, shape: tuple[int, ...], rows: int | None) -> None:
    fits = len(shape) == len(port.shape) and all(
        isinstance(declared, str) or declared == size
        for declared, size in zip(port.shape, shape, strict=True)
    )
    if fits and port.batch_axis is not None:
        fits = rows is not None and port.batch_axis < len(shape) and shape[port.batch_axis] % rows == 0
    require(fits, "a plan has the wrong shape for an input or output")


def _check_plan(plan: ExecutionPlan, slots: Mapping[str, int]) -> None:
    for buffer in plan.buffers:
        if buffer.slot is not None:
            room = slots.get(buffer.slot, 0)
        else:
            room = plan.arenas[buffer.arena] if buffer.arena < len(plan.arenas) else 0
        require(buffer.offset + buffer.type.nbytes <= room, "a buffer lies outside its memory")
    for index, data in plan.constants.items():
        fits = index < len(plan.buffers) and len(data) <= plan.buffers[index].type.nbytes
        require(fits, "a constant does not fit its buffer")
    require(all(code.binary < len(plan.binaries) for code in plan.kernels), "a kernel has no code")
    for dispatch in plan.dispatches:
        require(dispatch.kernel < len(plan.kernels), "a dispatch has no kernel")
        arguments = plan.kernels[dispatch.kernel].arguments
        require(
            all(index < len(plan.buffers) for index in dispatch.operands)
            and all(argument < len(dispatch.operands) for argument in arguments),
            "a dispatch has an operand that does not exist",
        )
        for each in plan.kernels[dispatch.kernel].tensor_maps:
            require(each.parameter < len(arguments), "a tensor map has no operand")
            _check_tensor_map(each, plan.buffers[dispatch.operands[arguments[each.parameter]]])


def _check_tensor_map(map: TensorMap, buffer: Buffer) -> None:
    rank = len(map.shape)
    require(
        2 <= rank <= MOST_MAP_AXES and len(map.box) == rank == len(map.strides) + 1,
        "a tensor map is malformed",
    )
    require(map.offset < buffer.type.nbytes, "a tensor map lies outside its buffer")
