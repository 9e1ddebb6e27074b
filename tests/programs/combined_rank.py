"""One of the ranks of a draw. The arguments are its seed, its features as JSON, and a folder for results."""

import json
import sys
from pathlib import Path

import numpy as np

from gradkiln.train.distributed import job

from support.combinations.draws import Draw
from support.combinations.training import observed

if __name__ == "__main__":
    seed, features, folder = sys.argv[1:]
    seen = observed(Draw(int(seed), **json.loads(features)), Path(folder))
    np.savez(Path(folder, f"rank{job.current().rank}.npz"), **seen)
