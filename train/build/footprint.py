"""Saying how much memory a model needs, and what would help, when the device has too little."""

import contextlib
from collections.abc import Iterator

from ...ir.state import slots
from ...ir.state.schema import StateSchema
from ...ir.state.storage import CODE_BITS, STORAGES, stored_type
from ...ir.support.errors import OutOfMemory


@contextlib.contextmanager
def refusal_explained(schema: StateSchema, in_step: bool = False) -> Iterator[None]:
    """`in_step` is for a step's own memory, which is asked for once the state has its."""
    try:
        yield
    except OutOfMemory as error:
        lines = [f"{error}. The model needs {_needs(schema)}. These would help:", *_advice(schema, in_step)]
        raise OutOfMemory("\n  ".join(lines)) from None


def _bytes(count: int) -> str:
    return f"{count:,} bytes ({count / 2**30:.1f} GiB)"


def _needs(schema: StateSchema) -> str:
    held = [schema.types[slots.parameter(name)] for name in schema.parameters]
    weights = sum(type.nbytes for type in (*held, *schema.precision.slots(schema.parameters).values()))
    trained = sum(schema.parameters[name].nbytes for name in schema.trained)
    moments = f", {_bytes(trained)} for each moment of the optimizer" * bool(trained)
    return f"{_bytes(weights)} for its weights{moments}, and room for a step"


def _advice(schema: StateSchema, in_step: bool) -> Iterator[str]:
    shapes = [type.shape for type in schema.parameters.values()]
    trained = sum(schema.parameters[name].size for name in schema.trained)
    if in_step:
        yield "a smaller batch" + ", or recompute=" * bool(trained)
    if 2 * trained > sum(type.size for type in schema.parameters.values()):
        yield "training adapters alone, with gk.nn.lora"
    now = sum(schema.types[slots.parameter(name)].nbytes for name in schema.parameters)
    for storage in (STORAGES[0], *CODE_BITS):
        then = sum(stored_type(shape, storage if len(shape) > 1 else None).nbytes for shape in shapes)
        if then < 0.8 * now:
            yield (
                f'weights="{storage}" in load_pretrained, or g.freeze(pattern, "{storage}"): '
                f"about {then / 2**30:.1f} GiB of weights"
            )
    yield "a device with more memory free"
