"""An estimate, and no measurement, of data-parallel training on 8 and 64 GPUs, as a table."""

import math

from gradkiln.cli.workloads import WORKLOADS
from gradkiln.passes.distributed.buckets import BUCKET_BYTES

from benchmarks.training.recompute import SCALES, transformer

GPUS_IN_A_MACHINE = 8

# Assumed, in GB/s.
HOST_COPY = 10  # between one GPU and pageable host memory
SHARED_MEMORY = 6  # what one rank gets through in an MPI sum within a machine
NVLINK = 200  # and in NCCL's sum of one bucket
NETWORK = 25  # of one machine
# Assumed too.
BACKWARD_SHARE = 2 / 3
# What the separate update and the host's wait add to a step among ranks. Measured on chargpt, with one rank.
AMONG_RANKS_MS = 0.3

CHARGPT, TRANSFORMER = WORKLOADS["chargpt"].graph(), transformer(*SCALES["full"][:4])

# Milliseconds for a step on one H200.
STEPS = {
    "chargpt, bf16": (CHARGPT, 3.6),
    "the 12-layer transformer of `benchmarks/training/recompute.py`, f32": (TRANSFORMER, 9.3),
}


def rings_ms(megabytes: float, gpus: int, local_rate: float) -> float:
    """A ring within each machine, and then one among them."""

    def ring(members: int) -> float:
        return 2 * (members - 1) / members

    local, machines = min(gpus, GPUS_IN_A_MACHINE), math.ceil(gpus / GPUS_IN_A_MACHINE)
    return megabytes * (ring(local) / local_rate + ring(machines) / NETWORK)


def over_mpi(alone: float, megabytes: float, gpus: int) -> float:
    return alone + 2 * megabytes / HOST_COPY + rings_ms(megabytes, gpus, SHARED_MEMORY)


def over_nccl(alone: float, megabytes: float, gpus: int) -> float:
    """Equal buckets fill at even intervals of the backward pass, and are summed one after another."""
    count, end = math.ceil(megabytes * 1e6 / BUCKET_BYTES), 0.0
    for later in reversed(range(count)):
        filled = alone * (1 - BACKWARD_SHARE * later / count)
        end = max(end, filled) + rings_ms(megabytes / count, gpus, NVLINK)
    return end


def main() -> None:
    print("| model | gradients | step on one GPU | over | on 8 | speed-up | on 64 | speed-up |")
    print("| --- " * 8 + "|")
    for name, (graph, alone) in STEPS.items():
        megabytes = sum(4 * math.prod(tensor.shape) for tensor in graph.parameters.values()) / 1e6
        cells = [name, f"{megabytes:.0f} MB", f"{alone:.1f} ms"]
        for carrier, model in {"NCCL": over_nccl, "MPI": over_mpi}.items():
            cells.append(carrier)
            for gpus in (8, 64):
                step = model(alone, megabytes, gpus) + AMONG_RANKS_MS
                cells += [f"{step:.1f} ms", f"{gpus * alone / step:.1f}"]
            print(f"| {' | '.join(cells)} |")
            cells = [""] * 3


if __name__ == "__main__":
    main()
