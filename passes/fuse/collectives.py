"""No kernel can hold a collective, so fusion sees its operand as a result and its value as a leaf."""

from ...ir.copier import Copier
from ...ir.ops import Kind
from ...ir.program import IRModule, Program, Value, read

_SENT, _RECEIVED = "sent:", "received:"


class Cut:
    """`program` has no collectives. A leaf that stands for one has the number of its exchange as `turn`."""

    def __init__(self, whole: Program) -> None:
        self.program, self._whole = whole, whole
        found = [value for value in whole.values if value.kind is Kind.COLLECTIVE]
        self._numbers = {value: n for n, value in enumerate(found)}
        if not found:
            return
        turns = {key: n for n, key in enumerate(sorted(set(map(exchange_of, found))), 1)}
        uses = whole.uses()
        values: list[Value] = []
        copies: dict[Value, Value] = {}
        sent: dict[str, Value] = {}
        for value in whole.values:
            op, args, attrs = value.op, [copies[arg] for arg in value.args], value.attrs
            if value in self._numbers:
                (operand,), number = args, self._numbers[value]
                if uses[value.args[0]] > 1:
                    # The exchange overwrites it, so the other users must not read it from there.
                    operand = Value(
                        None, "reshape", args, {"shape": operand.shape}, operand.type, value.origin
                    )
                    values.append(operand)
                sent[f"{_SENT}{number}"], slot = operand, f"{_RECEIVED}{number}"
                op, args, attrs = "slot", [], {"slot": slot, "turn": turns[exchange_of(value)]}
            copies[value] = Value(None, op, args, attrs, value.type, value.origin)
            values.append(copies[value])
        results = {slot: copies[value] for slot, value in whole.results.items() if value.op != "all_gather"}
        self.program = Program(values, results | sent)

    def mend(self, ir_module: IRModule) -> IRModule:
        """Puts the collectives back, between the kernels that `program` has become."""
        if not self._numbers:
            return ir_module
        b, received = (
            Copier(read(ir_module)),
            {f"{_RECEIVED}{n}": value for value, n in self._numbers.items()},
        )

        def collective(value: Value) -> Value:
            sent = b.program.results[f"{_SENT}{self._numbers[value]}"]
            return b.copy(value, {value.args[0]: b.copies[sent]})

        def operand(value: Value) -> Value:
            slot = value.attrs.get("slot")
            return collective(received[slot]) if slot in received else b.copies[value]

        results = b.run(
            lambda x: b.call_again(x, x.attrs["kernel"], map(operand, x.args)) if x.op == "fused" else None
        )
        return b.finish(
            {
                slot: collective(value) if value.op == "all_gather" else results[slot]
                for slot, value in self._whole.results.items()
            }
        )


def exchange_of(collective: Value) -> tuple[int, int]:
    return collective.attrs["round"], collective.attrs["bucket"]
