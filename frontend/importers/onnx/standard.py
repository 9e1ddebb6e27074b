"""What the standard says of a node: whether it is well formed, its results, and its definition."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ....ir.types import show
from ...graph import Graph
from ..common.refusals import UnsupportedError, refuse_unless
from ..common.values import Value, dtype_of, nothing
from .node import dtype_numbered

_NUMBERS = {"float32": onnx.TensorProto.FLOAT, "int32": onnx.TensorProto.INT64, "bool": onnx.TensorProto.BOOL}
_LONGEST_SETTING = 64
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


class Standard:
    """One call of one of the standard's operators."""

    def __init__(
        self, schema: Any, proto: Any, attributes: Mapping[str, Any], inputs: Sequence[Value]
    ) -> None:
        self.schema, self.proto, self.attributes, self.inputs = schema, proto, attributes, inputs

    def check(self) -> None:
        schema, count = self.schema, len(self.inputs)
        refuse_unless(count <= schema.max_input, f"it has {count} inputs, but takes {schema.max_input}")
        for position, declared in enumerate(schema.inputs):
            given = position < count and self.inputs[position] is not None
            refuse_unless(given or declared.option == _OPTIONAL, f"its input {declared.name} is missing")
        for name, declared in schema.attributes.items():
            if name in self.attributes:
                fits = self.attributes[name].type == int(declared.type)
                refuse_unless(fits, f"the attribute {name} must be of type {declared.type.name}")
            else:
                refuse_unless(not declared.required, f"the attribute {name} is missing")

    def _call(self) -> Any:
        names = ["" if x is None else f"x{position}" for position, x in enumerate(self.inputs)]
        call = onnx.helper.make_node(self.proto.op_type, names, self.proto.output)
        for name, attribute in self.attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        return call

    def _types(self) -> list[Any]:
        return [
            onnx.TypeProto()
            if x is None or isinstance(x, list)
            else onnx.helper.make_tensor_type_proto(
                _NUMBERS[dtype_of(x)], [size if isinstance(size, int) else str(size) for size in x.shape]
            )
            for x in self.inputs
        ]

    def _result_types(self) -> dict[str, Any]:
        types = {f"x{position}": each for position, each in enumerate(self._types())}
        settings = {
            f"x{position}": onnx.numpy_helper.from_array(x.astype("int64") if x.dtype.kind == "i" else x)
            for position, x in enumerate(self.inputs)
            if isinstance(x, np.ndarray) and x.size <= _LONGEST_SETTING
        }
        return onnx.shape_inference.infer_node_outputs(self.schema, self._call(), types, settings)

    def empty_results(self, g: Graph) -> list[Value] | None:
        """Its results, if none of them has any elements."""
        try:
            types = self._result_types()
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return None
        results = []
        sizes = {str(size): size for x in self.inputs for size in getattr(x, "shape", ())}
        for name in filter(None, self.proto.output):
            tensor = types.get(name, onnx.TypeProto()).tensor_type
            shape = [
                size.dim_value if size.HasField("dim_value") else sizes.get(size.dim_param)
                for size in tensor.shape.dim
            ]
            if 0 not in shape or None in shape:
                return None
            results.append(nothing(g, shape, dtype_numbered(tensor.elem_type)))
        return results

    def definition(self) -> Any:
        """The operator in terms of simpler ones."""
        if self.schema.has_function:
            return self.schema.function_body
        body = self.schema.get_context_dependent_function_with_opset_version(
            max(self.schema.context_dependent_function_opset_versions),
            self._call().SerializeToString(),
            [each.SerializeToString() for each in self._types()],
        )
        if not body:
            raise misfit(self.inputs, {})
        return onnx.FunctionProto.FromString(body)


def _described(x: Value) -> str:
    if isinstance(x, np.ndarray) and 0 < x.size <= 8:
        return str(x.tolist())
    return "a sequence" if isinstance(x, list) else f"{dtype_of(x)}{show(x.shape)}"


def misfit(inputs: Sequence[Value], attributes: Mapping[str, Any]) -> UnsupportedError:
    given = [_described(x) for x in inputs if x is not None]
    given += [f"{name}={value!r}" for name, value in attributes.items() if not isinstance(value, np.ndarray)]
    return UnsupportedError(f"its operands and attributes do not fit each other: {', '.join(given)}")
