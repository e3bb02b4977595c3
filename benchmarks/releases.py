"""The regressor's time on quality.py's problems, beside that of the first release.

Each version runs in a process of its own, on one thread, and the two take turns.
"""

import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from report import print_header, print_row
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from tables import gaussian, real_tables, split
from threadpoolctl import threadpool_limits

FIRST_RELEASE, ROOT = "5d36ae0", Path(__file__).parents[1]
N_SPLITS, N_REPEATS = 10, 3


def start(source):
    sys.path.insert(0, str(source))
    warnings.simplefilter("ignore")
    threadpool_limits(1)


def milliseconds(old, new):
    """Return the least CPU time of a few fits."""
    from skboost import LLBoostRegressor

    model = LLBoostRegressor(FrozenEstimator(Ridge().fit(*old)), protect=old[0])
    clocks = [time.process_time()]
    for _ in range(N_REPEATS):
        model.fit(*new)
        clocks.append(time.process_time())
    return 1000 * np.diff(clocks).min()


def main(folder):
    command = [
        "git",
        "archive",
        "--output",
        folder / "old.tar",
        FIRST_RELEASE,
        "skboost",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "old.tar", folder, filter="data")
    cases = {
        "Gaussian, noise 0.5, 100 + 100": partial(gaussian, noise=0.5),
        "pure noise, 100 + 100": partial(gaussian, signal=0.0, noise=1.0),
    }
    for name, X, y in real_tables():
        if not name.endswith(("water", "protein")):
            cases[f"{name}, 50 + 50"] = partial(split, X, y, 50, 50)
    pool = partial(ProcessPoolExecutor, 1, get_context("spawn"), start)
    print_header("problem", "first release, ms", "now, ms", "ratio")
    with pool([folder]) as first, pool([ROOT]) as current:
        for name, draw in cases.items():
            times = [
                [
                    each.submit(milliseconds, old, new).result()
                    for each in (first, current)
                ]
                for old, new, _ in map(draw, range(N_SPLITS))
            ]
            before, now = np.mean(times, axis=0)
            print_row(name, f"{before:.1f}", f"{now:.1f}", f"{now / before:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
