"""One of the ranks of a draw. The arguments are its attributes as JSON, and a folder for results."""

import json
import sys
from pathlib import Path

import numpy as np

from gradkiln.train.distributed import job

from support.combinations.draws import Draw
from support.combinations.training import observed

if __name__ == "__main__":
    (attributes, folder), draw = sys.argv[1:], object.__new__(Draw)
    vars(draw).update(json.loads(attributes))
    seen = observed(draw, Path(folder))
    np.savez(Path(folder, f"rank{job.current().rank}.npz"), **seen)
