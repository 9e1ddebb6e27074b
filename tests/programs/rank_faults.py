"""Under mpiexec: the last rank alone meets a bad id, and every rank must be as if no rank had stepped."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.train.distributed import job


def learner(sharded):
    g = gk.Graph()
    table = g.parameter("table", [6, 3], np.arange(18.0))
    g.set_outputs([g.mean(g.embedding(g.input("ids", [2], "int32") + 1, table) ** 2)])
    made = gk.Learner(g, gk.Optimizer.adam(0.1), gk.schedules.exponential(0.5), device="cpu")
    if sharded:
        made.grad_sharded()
    return made


def main():
    ranks = job.current()
    good, last = {"ids": [ranks.rank, 4]}, ranks.rank == ranks.size - 1
    for sharded in (False, True):
        hit, spared = learner(sharded), learner(sharded)
        for looks in (True, ranks.leads):
            hit.step({"ids": [0, 5 if last else 1]})
            hit.step(good)
            if looks:
                with pytest.raises(gk.InputError, match="computed id" if last else "another rank"):
                    hit.session().wait()
            hit.step(good)
            spared.step(good)
            np.testing.assert_array_equal(hit.model()["table"], spared.model()["table"])
            assert hit.lr_current() == spared.lr_current()


if __name__ == "__main__":
    main()
