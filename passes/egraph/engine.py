"""Runs egglog. Rules come from files and the program from tables of numbers, so no user's text is parsed."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...ir.support.forks import check_compiler
from ...ir.support.imports import import_egglog

import_egglog()
from egglog import bindings  # noqa: E402

Facts = Mapping[str, Sequence[tuple[Any, ...]]]


class Row(NamedTuple):
    """A constructor's arguments and its e-class. E-classes are opaque and hashable."""

    inputs: list[Any]
    eclass: Any
    subsumed: bool


class EGraph:
    """An e-graph with the rules of `files`, and with `facts` in the relations that they declare."""

    def __init__(self, files: Iterable[Path], facts: Facts) -> None:
        check_compiler()
        self.matches: Counter[str] = Counter()
        with tempfile.TemporaryDirectory(prefix="gradkiln-") as folder:
            self._egraph = bindings.EGraph(fact_directory=folder)
            for file in files:
                self._execute(file.read_text(encoding="utf-8"))
            for relation, rows in facts.items():
                if rows:
                    text = "".join("\t".join(map(str, row)) + "\n" for row in rows)
                    Path(folder, relation).write_bytes(text.encode())
                    self._execute(f'(input {relation} "{relation}")')

    def _execute(self, program: str) -> list[Any]:
        return list(self._egraph.run_program(*self._egraph.parse_program(program)))

    def run(self, schedule: str) -> bool:
        """Whether the schedule changed anything."""
        report = self._execute(f"(run-schedule {schedule})")[0].report
        self.matches.update({rule: count for rule, count in report.num_matches_per_rule.items() if count})
        return bool(report.updated)

    def tables(self, names: Iterable[str]) -> dict[str, list[Row]]:
        egraph = self._egraph
        readers = {"i64": egraph.value_to_i64, "f64": egraph.value_to_f64, "String": egraph.value_to_string}
        functions = egraph.freeze().functions
        tables: dict[str, list[Row]] = {}
        for name in names:
            sorts = functions[name].input_sorts
            plain = [(column, readers[sort]) for column, sort in enumerate(sorts) if sort in readers]
            rows = tables[name] = []
            for row in functions[name].rows:
                inputs = row.inputs
                for column, reader in plain:
                    inputs[column] = reader(inputs[column])
                rows.append(Row(inputs, row.output, row.subsumed))
        return tables
