"""From an ONNX model to a Graph, node by node."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from ....ir.support.errors import DataError, GradkilnError, GraphError
from ....ir.support.origins import printable
from ...analysis.parameter_info import initial_value
from ...graph import Graph
from ...recorder import user_line
from ...tensor import Tensor
from ..common.integers import watch
from ..common.refusals import Refusals, refuse_unless
from ..common.values import Value, as_output, is_empty
from ..common.widths import NARROW, checked_long_inputs, declared_input, in_output_dtype
from .branches import guarded, selected
from .file import OnnxFile, nodes_within
from .integer_dtypes import IntegerDtypes
from .node import Node, dtype_named, dtype_numbered
from .operators import CONVERTERS
from .scans import scanned
from .settings import Settings
from .standard import Standard, misfit
from .ties import Tied
from .weights import STATISTICS, declare_weights, uses_of

NEWEST_OPSET = 29
DEEPEST_NESTING = 32
MOST_NODES = 200_000

_CONTRIBUTED = {("com.microsoft", "BiasGelu"), ("com.microsoft", "FastGelu")}
# These only restate a shape, or concern dtypes, outputs and modes that are refused anyway.
_IDLE_ATTRIBUTES = {"kernel_shape", "saturate", "round_mode", "stash_type", "storage_order", "seed"}

Scope = MutableMapping[str, Value]


class _Absent(NamedTuple):
    """An output that was not made. It has no `operator` if the cause has been noted already."""

    operator: str = ""
    position: int = 0


class _Context(NamedTuple):
    opset: int
    # Inside a function: the attributes of its call, and the node that a refusal should name.
    attributes: Mapping[str, Any]
    caller: Any = None
    within: tuple[str, ...] = ()
    may_be_skipped: bool = False


def _opset_of(owner: Any, default: int) -> int:
    return next((each.version for each in owner.opset_import if each.domain in ("", "ai.onnx")), default)


def _place(node: Any) -> str:
    return repr(next(filter(None, (node.name, *node.output)), ""))


def _needed(graph: Any) -> list[Any]:
    """Its nodes, less those that no output depends on."""
    wanted, kept = {getattr(output, "name", output) for output in graph.output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(filter(None, node.input))
            for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                wanted.update(name for inner in nodes_within(branch) for name in inner.input)
                wanted.update(output.name for output in branch.output)
    return kept[::-1]


def _input_shape(declared: Any) -> list[Any]:
    """An unnamed first axis is the batch. Any other gets a name of its own."""
    refuse_unless(declared.type.HasField("tensor_type"), "only tensors are supported")
    refuse_unless(declared.type.tensor_type.HasField("shape"), "its shape is not given")
    shape: list[int | str] = []
    for axis, size in enumerate(declared.type.tensor_type.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            shape.append(size.dim_value)
        else:
            shape.append(size.dim_param.strip("?") or (f"{declared.name}_{axis}" if axis else "batch"))
    return shape


class _Importer:
    def __init__(self, file: OnnxFile, clamps: bool) -> None:
        self.file, self.g, self.refusals = file, Graph(), Refusals()
        self.contents = Settings(self.g, clamps)
        self.integers = IntegerDtypes(self.g)
        self.functions = {(each.domain, each.name, each.overload): each for each in file.model.functions}
        self.converted = 0
        self.statistics = {name for name, uses in uses_of(file.model.graph).items() if uses <= STATISTICS}

    def graph(self, tied: Tied, int64_inputs: Any) -> Graph:
        source, opset = self.file.model.graph, _opset_of(self.file.model, 1)
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if opset > newest:
            self.refusals.add(f"operator set {opset}", f"the newest that is supported is {newest}")
            self.refusals.raise_if_any(self.file.path.name)
        scope: dict[str, Value] = {each.name: _Absent() for each in source.initializer}
        for sparse in source.sparse_initializer:
            scope[sparse.values.name] = _Absent()
            self.refusals.add("initializer", "sparse ones are not supported", repr(sparse.values.name))
        dtypes = {each.name: dtype_named(each.type.tensor_type.elem_type) for each in source.input}
        long_inputs = checked_long_inputs(int64_inputs, dtypes)
        for declared in source.input:
            if declared.name not in scope:
                scope[declared.name] = _Absent()
                with self.refusals.noting("input", repr(declared.name)):
                    shape, dtype = _input_shape(declared), dtype_numbered(declared.type.tensor_type.elem_type)
                    empty = 0 in shape and all(isinstance(size, int) for size in shape)
                    name, own = declared.name, dtypes[declared.name]
                    x = (
                        np.zeros(shape, dtype)
                        if empty
                        else declared_input(self.g, name, shape, own, name in long_inputs)
                    )
                    scope[name] = self.integers.declare(x, own)
        scope |= declare_weights(self.g, self.file, self.refusals, tied)
        nodes = [node for node in _needed(source) if not all(name in scope for name in node.output)]
        self._run(nodes, scope, _Context(opset, {}))
        outputs = {}
        for declared in source.output:
            value = self._value(scope, declared.name)
            if not isinstance(value, _Absent):
                with self.refusals.noting("output", repr(declared.name)):
                    refuse_unless(not isinstance(value, list), "only tensors are supported")
                    outputs[declared.name] = in_output_dtype(
                        self.g, as_output(self.g, value), self.integers.of(value)
                    )
        self.refusals.raise_if_any(self.file.path.name)
        self.g.set_outputs(outputs)
        return self.g

    def _value(self, scope: Scope, name: str) -> Value:
        if name not in scope:
            raise DataError(
                f"{self.file.path.name} is damaged: it reads {name!r}, which nothing before makes"
            )
        value = scope[name]
        if isinstance(value, _Absent) and value.operator:
            self.refusals.add(value.operator, f"its output {value.position} is not supported", repr(name))
            scope[name] = _Absent()
        return value

    def _run(self, nodes: Iterable[Any], scope: Scope, context: _Context) -> None:
        for proto in nodes:
            inputs = [self._value(scope, name) if name else None for name in proto.input]
            named = proto if context.caller is None else context.caller
            label = f"{named.domain}.{named.op_type}".lstrip(".")
            label += "" if context.caller is None else f", in its {proto.op_type}"
            scope.update(dict.fromkeys(proto.output, _Absent()))
            with self.refusals.noting(label, _place(named)):
                self._check_supported(proto, context)
                if not any(isinstance(x, _Absent) for x in inputs):
                    results = self._convert(proto, inputs, scope, context)
                    for position, name in enumerate(proto.output):
                        made = position < len(results)
                        scope[name] = results[position] if made else _Absent(label, position)

    def _schema(self, proto: Any, opset: int) -> Any:
        standard = proto.domain in ("", "ai.onnx") and onnx.defs.has(proto.op_type, opset)
        return onnx.defs.get_schema(proto.op_type, opset) if standard else None

    def _check_supported(self, proto: Any, context: _Context) -> None:
        if (proto.domain, proto.op_type, proto.overload) in self.functions:
            return
        if (proto.domain, proto.op_type) not in _CONTRIBUTED:
            schema = self._schema(proto, context.opset)
            defined = schema and (schema.has_function or schema.has_context_dependent_function)
            known = schema and (defined or proto.op_type in CONVERTERS or proto.op_type in ("If", "Scan"))
            refuse_unless(known, "Graph has no equivalent")

    def _convert(self, proto: Any, inputs: list[Value], scope: Scope, context: _Context) -> list[Value]:
        refuse_unless(len(context.within) < DEEPEST_NESTING, f"it is nested more than {DEEPEST_NESTING} deep")
        self.converted += 1
        refuse_unless(self.converted <= MOST_NODES, f"the model has more than {MOST_NODES:,} nodes in all")
        given = {
            each.name: context.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in proto.attribute
            if not each.ref_attr_name or each.ref_attr_name in context.attributes
        }
        function = self.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            defaults = {each.name: each for each in function.attribute_proto}
            return self._call(proto, function, inputs, defaults | given, context)
        schema = self._schema(proto, context.opset)
        standard = Standard(schema, proto, given, inputs)
        if schema:
            standard.check()
        if proto.op_type == "If":
            return self._if(inputs[0], given["then_branch"].g, given["else_branch"].g, scope, context)
        if proto.op_type == "Scan":
            return self._scan(inputs, given, scope, context)
        if schema and any(map(is_empty, inputs)) and (nothing := standard.empty_results(self.g)):
            return nothing
        specified = schema.attributes.items() if schema else ()
        defaults = {name: each.default_value for name, each in specified if each.default_value.type}
        if proto.op_type in CONVERTERS:
            if proto.op_type == "BatchNormalization":
                refuse_unless(
                    not context.may_be_skipped, "it cannot be in a branch that is chosen at run time"
                )
                inputs[3:5] = [self._statistic(x, proto.output[0]) for x in inputs[3:5]]
            results = self._directly(proto, inputs, given, defaults, context.opset)
            if results is not None:
                return results
        return self._call(proto, standard.definition(), inputs, defaults | given, context)

    def _directly(
        self, proto: Any, inputs: list[Value], given: dict[str, Any], defaults: dict[str, Any], opset: int
    ) -> list[Value] | None:
        attrs = {name: self._plain(each) for name, each in given.items()}
        node = Node(self.contents, proto, opset, inputs, attrs, self.file.from_torch)
        start = len(self.g._nodes)
        try:
            results = CONVERTERS[proto.op_type](node)
        except GradkilnError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A file can hold any numbers, and Python rejects the senseless ones in its own terms.
            raise misfit(inputs, attrs) from error
        label = printable(f"{proto.op_type} {_place(proto)}")
        schema = self._schema(proto, opset)
        dtypes = [self.integers.of_result(schema, n, inputs, attrs) for n in range(len(proto.output))]
        watch(self.g, self.g._nodes[start:], label, user_line(), all(dtype in NARROW for dtype in dtypes))
        if results is None:
            return None
        for name in sorted(node.attrs.unread - _IDLE_ATTRIBUTES):
            usual = name in defaults and self._plain(defaults[name]) == attrs[name]
            refuse_unless(usual, f"the attribute {name}={attrs[name]!r} is not supported")
        made = results if isinstance(results, tuple) else [results]
        made = self.contents.checked([self.contents.settled(x) for x in made])
        return [self.integers.converted(x, dtype) for x, dtype in zip(made, dtypes, strict=False)]

    def _plain(self, attribute: Any) -> Any:
        if attribute.type != onnx.AttributeProto.TENSOR:
            return onnx.helper.get_attribute_value(attribute)
        dtype_numbered(attribute.t.data_type)
        return self.file.array(attribute.t)

    def _statistic(self, x: Value, owner: str) -> Value:
        """Training writes to it, so it must be a parameter that nothing else reads or trains."""
        if isinstance(x, Tensor) and x._op == "parameter":
            name = x._attrs["name"]
            if name in self.statistics:
                self.statistics.remove(name)
                return x
            x = initial_value(self.g, name, 0)
        if not isinstance(x, np.ndarray):
            return x
        return self.g.parameter(f"{owner}.statistic_{len(self.g._parameters)}", x.shape, x, trainable=False)

    def _if(
        self, condition: Value, then: Any, otherwise: Any, scope: Scope, context: _Context
    ) -> list[Value]:
        """Unless the condition is known, both branches run and one's results are kept."""
        refuse_unless(math.prod(condition.shape) == 1, "needs a condition of one element")
        known = self.contents.of(condition)
        if known is not None:
            return self._branch(then if known.item() else otherwise, scope, context)
        holds, context = self.g.reshape(condition, []), context._replace(may_be_skipped=True)
        first = self._branch(then, guarded(self.contents, holds, then, scope), context)
        second = self._branch(otherwise, guarded(self.contents, ~holds, otherwise, scope), context)
        if any(isinstance(x, _Absent) for x in (*first, *second)):
            return [_Absent() for _ in first]
        return selected(self.g, holds, first, second)

    def _scan(
        self, inputs: list[Value], given: dict[str, Any], scope: Scope, context: _Context
    ) -> list[Value]:
        refuse_unless(context.opset >= 9, "its form of operator set 8 is not supported")
        attrs = {name: self._plain(each) for name, each in given.items()}
        names = [each.name for each in attrs["body"].input]
        refuse_unless(len(names) == len(inputs), f"its body takes {len(names)} inputs, not {len(inputs)}")

        def body(operands: list[Tensor]) -> list[Value]:
            pairs = zip(operands, inputs, strict=True)
            typed = (self.integers.declare(x, self.integers.of(outer)) for x, outer in pairs)
            made = self._branch(attrs["body"], ChainMap(dict(zip(names, typed, strict=True)), scope), context)
            refuse_unless(not any(isinstance(x, _Absent) for x in made), "its body cannot be read")
            dtypes.extend(map(self.integers.of, made))
            return made

        dtypes: list[str] = []
        results = scanned(self.g, body, inputs, attrs)
        return list(map(self.integers.declare, results, dtypes))

    def _branch(self, branch: Any, outer: Scope, context: _Context) -> list[Value]:
        scope = ChainMap({each.name: self.file.array(each) for each in branch.initializer}, outer)
        self._run(_needed(branch), scope, context._replace(within=(*context.within, "If")))
        return [self._value(scope, output.name) for output in branch.output]

    def _call(
        self, proto: Any, function: Any, inputs: list[Value], attributes: dict[str, Any], outer: _Context
    ) -> list[Value]:
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        own = (proto.domain, proto.op_type, proto.overload) in self.functions
        caller = None if own else proto if outer.caller is None else outer.caller
        name = f"{proto.domain}.{proto.op_type}:{proto.overload}"
        refuse_unless(name not in outer.within, "it calls itself")
        opset, within = _opset_of(function, outer.opset), (*outer.within, name)
        context = _Context(opset, attributes, caller, within, outer.may_be_skipped)
        self._run(function.node, scope, context)
        wanted = zip(proto.output, function.output, strict=False)
        return [self._value(scope, inner) if name else None for name, inner in wanted]


def graph_of(file: OnnxFile, tied: Tied = None, int64_inputs: Any = ()) -> Graph:
    """A model that needs a slice's full length is read with that, and refused at sizes that fall short."""
    importer = _Importer(file, clamps=True)
    try:
        return importer.graph(tied, int64_inputs)
    except GraphError:
        if not importer.contents.has_clamped:
            raise
    return _Importer(file, clamps=False).graph(tied, int64_inputs)
