"""What a build did, for people."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...passes.context import Record


@dataclass
class OptimizeReport:
    """How the main plan was compiled. With named sizes it is filled in by the first step.

    rules_fired   how often each rewrite rule matched
    fusions       how often each kind of fusion was chosen
    nodes_*       operators before and after rewriting
    kernels_*     with one kernel per operator, and as fused
    dispatches    launches in one step, once independent kernels are joined
    egraph_nodes  the size of each pass's e-graph
    seconds       by pass
    tensor_cores  on CUDA and Vulkan, beyond fp32: distinct kernels by their instruction, or why none serves
    missed        the operators that miss a fast path, each with the reason and its line
    exact_sizes   the operators that cannot take a run-time size, so that each set of sizes gets its own plan
    large_outputs the bytes of each output of 64 MiB or more, which are held, and written in every step
    from_cache    whether the plan was loaded, so that all this tells of the build that made it
    """

    device: str
    rules_fired: dict[str, int] = field(default_factory=dict)
    fusions: dict[str, int] = field(default_factory=dict)
    nodes_before: int = 0
    nodes_after: int = 0
    kernels_before: int = 0
    kernels_after: int = 0
    dispatches: int = 0
    egraph_nodes: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    tensor_cores: dict[str, int] = field(default_factory=dict)
    large_outputs: dict[str, int] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)
    from_cache: bool = False
    exact_sizes: list[str] = field(default_factory=list)

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())

    def __str__(self) -> str:
        if not self.seconds:
            return f"Nothing compiled for {self.device} yet"
        rows = {
            "nodes": f"{self.nodes_before} -> {self.nodes_after}",
            "kernels": f"{self.kernels_before} -> {self.kernels_after}, in {self.dispatches} dispatches",
            "rules fired": _counts(self.rules_fired),
            "fusions": _counts(self.fusions),
            "e-graph nodes": _counts(self.egraph_nodes),
            "seconds": ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.seconds.items()),
        }
        if self.tensor_cores:
            rows["tensor cores"] = _counts(self.tensor_cores)
        if self.large_outputs:
            sizes = ", ".join(f"{name} takes {n / 2**20:,.0f} MiB" for name, n in self.large_outputs.items())
            rows["large outputs"] = f"{sizes}; what is no output need not be stored whole in every step"
        heading = f"Compiled for {self.device} in {self.total_seconds:.2f} s"
        heading += " by an earlier build, and loaded from the cache" * self.from_cache
        lines = [*rows.items(), *(("missed", text) for text in self.missed)]
        lines += [("exact sizes", text) for text in self.exact_sizes]
        return "\n".join([heading, *(f"  {name:<14} {text}" for name, text in lines)])


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"


def fill_report(report: OptimizeReport, record: Record) -> None:
    report.rules_fired = dict((+record.rules).most_common())
    report.fusions = dict((+record.fusions).most_common())
    unchanged = record.kernels_before, record.kernels_before
    report.nodes_before, report.nodes_after = record.nodes.get("rewrite", unchanged)
    report.kernels_before, report.kernels_after = record.kernels_before, record.kernels_after
    report.missed = list(dict.fromkeys(record.missed))
    report.dispatches, report.from_cache = record.dispatches, record.from_cache
    report.egraph_nodes = dict(record.egraphs)
    report.large_outputs = dict(record.large_outputs)
    report.seconds = dict(record.seconds)
    report.tensor_cores = dict(sorted(record.tensor_cores.items()))
