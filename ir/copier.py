"""The loop with which passes copy a program, changing some of its values on the way."""

from collections.abc import Callable, Iterable

from .kernel import Kernel
from .program import Builder, Program, Value


class Copier(Builder):
    """`copies` has what stands for each value of `program` so far."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.copies: dict[Value, Value] = {}
        self._outputs: list[Value] = []

    def run(self, rule: Callable[[Value], Value | None] = lambda value: None) -> dict[str, Value]:
        """Each value becomes what `rule` emits for it, or with None a plain copy. Gives the results."""
        for value in self.program.values:
            self.origin = value.origin
            self.copies[value] = rule(value) or self.again(value)
        return {slot: self.copies[value] for slot, value in self.program.results.items()}

    def again(self, value: Value) -> Value:
        return self.copy(value, self.copies)

    def call_again(self, value: Value, kernel: Kernel, args: Iterable[Value]) -> Value:
        """For an output of a fused call, that of `kernel` on `args`. The first output makes the call."""
        if value.attrs["output"] == 0:
            self._outputs = self.call(kernel, list(args), value.attrs["origins"])
        return self._outputs[value.attrs["output"]]

    def operands(self, value: Value) -> list[Value]:
        return [self.copies[arg] for arg in value.args]
