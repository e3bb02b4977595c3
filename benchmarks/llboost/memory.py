"""Peak resident memory of a whole process that makes the data and fits (Linux)."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy import sparse

from benchmarks._common.report import print_header, print_row
from skboost import LLBoostClassifier


def peak_megabytes(n_rows, n_features, density, parameters):
    rng = np.random.default_rng(0)
    shape = (2 * n_rows, n_features)
    if density < 1:
        X = sparse.random_array(shape, density=density, rng=rng, format="csr")
    else:
        X = rng.normal(size=shape)
    y = (X @ rng.normal(size=(n_features, 10))).argmax(axis=1)
    model = LLBoostClassifier(device="cpu", random_state=0, **parameters)
    model.fit(X[:n_rows], y[:n_rows], X_val=X[n_rows:], y_val=y[n_rows:])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    random = {"solver": "random", "gamma": 5.0}
    cases = [
        *((200, 2048, 1, random | {"n_candidates": 10**p}) for p in (4, 5, 6)),
        (200, 50_000, 1, {}),
        (200, 50_000, 1, random),
        (2000, 200_000, 0.0005, {}),
    ]
    print_header("rows", "features", "density", "parameters", "peak, MiB")
    for n_rows, n_features, density, parameters in cases:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peak = process.submit(
                peak_megabytes, n_rows, n_features, density, parameters
            )
            sizes = f"{n_rows:,} + {n_rows:,}", f"{n_features:,}", density
            print_row(*sizes, parameters or "default", f"{peak.result():.0f}")
