"""Messages between the tuner and its workers: JSON, with any `bytes` in it sent raw after it."""

import dataclasses
import json
import struct
from typing import IO, Any, NamedTuple

from ...ir.device import DeviceSpec
from ...ir.kernel import Kernel, Launch, Node
from ...ir.plan import KernelCode
from ...ir.state.precision import Precision
from ...ir.state.update_rule import UpdateRule
from ...ir.types import TensorType
from ...passes.context import PassContext
from ...train.build.plan_file import as_tuples

_LENGTH = struct.Struct("<Q")
_BYTES = "$bytes"


class Code(NamedTuple):
    """One launch, compiled alone. `shape` has the other fields of its KernelCode."""

    binary: bytes
    name: str
    shape: dict[str, Any]

    @staticmethod
    def of(binary: bytes, code: KernelCode) -> "Code":
        return Code(binary, code.name, {k: v for k, v in vars(code).items() if k not in ("name", "binary")})

    def placed(self, binary: int) -> KernelCode:
        return KernelCode(self.name, binary, **_with_tuples(self.shape))


def send(stream: IO[bytes], message: Any) -> None:
    blobs: list[bytes] = []

    def set_aside(blob: bytes) -> dict[str, int]:
        blobs.append(blob)
        return {_BYTES: len(blob)}

    text = json.dumps(message, default=set_aside).encode()
    for part in (_LENGTH.pack(len(text)), text, *blobs):
        stream.write(part)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError when the other side has gone."""

    def exactly(count: int) -> bytes:
        data = stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    text = exactly(*_LENGTH.unpack(exactly(_LENGTH.size)))
    return json.loads(text, object_hook=lambda item: exactly(item[_BYTES]) if _BYTES in item else item)


def encode_launch(launch: Launch) -> list[Any]:
    return [(kernel.nodes, kernel.inputs, kernel.outputs, kernel.digest) for kernel in launch]


def decode_launch(encoded: list[Any]) -> Launch:
    kernels = []
    for nodes, inputs, outputs, digest in as_tuples(encoded):
        nodes = tuple(Node(op, args, attrs, TensorType(*type)) for op, args, attrs, type in nodes)
        kernels.append(Kernel(nodes, inputs, outputs))
        assert kernels[-1].digest == digest, "a kernel holds something that JSON does not keep"
    return tuple(kernels)


def encode_context(context: PassContext) -> dict[str, Any]:
    """All that tells the passes what to do."""
    fields = {k: v for k, v in vars(context).items() if k not in ("observer", "record")}
    return {k: vars(v) if dataclasses.is_dataclass(v) else v for k, v in fields.items()}


def decode_context(encoded: dict[str, Any]) -> PassContext:
    fields = _with_tuples(encoded)
    for name, type in {"spec": DeviceSpec, "update": UpdateRule, "precision": Precision}.items():
        fields[name] = fields[name] and type(**_with_tuples(fields[name]))
    return PassContext(**fields)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: as_tuples(value) for name, value in fields.items()}
