"""Runs egglog. Rules come from files and the program from tables of numbers, so no user's text is parsed."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...ir.support.forks import check_compiler
from ...ir.support.imports import import_egglog

bindings = import_egglog()

Facts = Mapping[str, bytes]


def as_facts(relations: Mapping[str, Sequence[tuple[Any, ...]]]) -> dict[str, bytes]:
    """The rows of each relation, as egglog reads them."""
    lines = {name: "\t".join(["%s"] * len(rows[0])) + "\n" for name, rows in relations.items() if rows}
    return {name: "".join([line % row for row in relations[name]]).encode() for name, line in lines.items()}


class Table(NamedTuple):
    """A constructor's rows, by column: one for each argument, and then two more.

    E-classes are opaque and hashable.
    """

    inputs: list[Sequence[Any]]
    eclasses: list[Any]
    subsumed: list[bool]

    def rows(self) -> Iterator[tuple[tuple[Any, ...], Any, bool]]:
        inputs = zip(*self.inputs, strict=True) if self.inputs else [()] * len(self.eclasses)
        return zip(inputs, self.eclasses, self.subsumed, strict=True)


class EGraph:
    """An e-graph with the rules of `files`, and with `facts` in the relations that they declare.

    Only the thread that made it may use it. Other threads go on while it runs.
    """

    def __init__(self, files: Iterable[Path], facts: Facts) -> None:
        check_compiler()
        self.matches: Counter[str] = Counter()
        with tempfile.TemporaryDirectory(prefix="gradkiln-") as folder:
            self._egraph = bindings.EGraph(fact_directory=folder)
            for file in files:
                self._execute(file.read_text(encoding="utf-8"))
            for relation, text in facts.items():
                Path(folder, relation).write_bytes(text)
            self._execute("".join(f'(input {relation} "{relation}")' for relation in facts))

    def _execute(self, program: str) -> list[Any]:
        return list(self._egraph.run_program(*self._egraph.parse_program(program)))

    def run(self, schedule: str) -> bool:
        """Whether the schedule changed anything."""
        report = self._execute(f"(run-schedule {schedule})")[0].report
        self.matches.update({rule: count for rule, count in report.num_matches_per_rule.items() if count})
        return bool(report.updated)

    def tables(self, names: Iterable[str]) -> dict[str, Table]:
        egraph = self._egraph
        readers = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64, "String": egraph.value_to_string}
        functions = egraph.freeze().functions
        tables: dict[str, Table] = {}
        for name in names:
            sorts, rows = functions[name].input_sorts, functions[name].rows
            cells = [cell for row in rows for cell in row.inputs]
            columns = ((sort, cells[n :: len(sorts)]) for n, sort in enumerate(sorts))
            tables[name] = Table(
                [list(map(readers[sort], column)) if sort in readers else column for sort, column in columns],
                [row.output for row in rows],
                [row.subsumed for row in rows],
            )
        return tables
