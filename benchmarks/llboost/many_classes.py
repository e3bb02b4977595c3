"""One fix in a head as large as GPT-2's: its time, and its peak of memory."""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks._common.report import peak_bytes, print_header, print_row
from skboost import LLBoostClassifier, make_head

N_CLASSES, N_FEATURES, N_PROTECTED = 50_257, 768, 1000


def measure(dtype):
    """Return the cells for random float32 weights, and rows of that type."""
    rng = np.random.default_rng(0)
    coef = rng.standard_normal((N_CLASSES, N_FEATURES), np.float32) / N_FEATURES**0.5
    head = make_head(coef, np.zeros(N_CLASSES), np.arange(N_CLASSES))
    old, X = np.split(rng.standard_normal((N_PROTECTED + 1, N_FEATURES), dtype), [-1])
    model = LLBoostClassifier(head, protect=old)
    start = time.process_time()
    peak = peak_bytes(lambda: model.fit(X, [5], must_fix=True))
    seconds = time.process_time() - start
    flips = np.sum(model.predict(old) != head.predict(old))
    fixed = model.predict(X)[0] == 5
    return f"{seconds:.0f}", f"{peak / coef.nbytes:.1f}", fixed, flips


if __name__ == "__main__":
    print_header("rows", "CPU seconds", "peak / weights", "fixed", "flips")
    with threadpool_limits(1):
        for dtype in ("float32", "float64"):
            print_row(dtype, *measure(dtype))
