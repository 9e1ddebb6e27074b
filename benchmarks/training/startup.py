"""Builds a workload through a plan cache and takes one step; `mlps.py` starts it in a new process."""

import json
import sys
import time

import gradkiln as gk
from gradkiln.ir.support.imports import import_compiler, import_egglog

from benchmarks.common.workloads import WORKLOADS


def main(name: str, device: str, cache: str, cold: bool) -> None:
    if cold:
        import scipy.optimize  # noqa: F401

        import_egglog()
        import_compiler()
    workload, start = WORKLOADS[name], time.perf_counter()
    session = gk.build_session_cached(workload.graph(), cache, device=device)
    built = time.perf_counter() - start
    x, labels = workload.data(1)
    session.step({"x": x, "labels": labels})
    session.wait()
    compilers = sorted({"tvm", "egglog.bindings"} & sys.modules.keys())
    if not cold and (compilers or not session.from_cache):
        raise SystemExit(f"the start was not warm: from_cache={session.from_cache}, imported {compilers}")
    print(json.dumps({"build_s": built, "finished_at": time.time()}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4] == "cold")
