"""Keeping every label with the defaults, where the protected rows are in a file.

The floor is one float32 Gram matrix of those rows. The largest file takes 10.5 GB.
Keep the machine otherwise idle, or count CPU seconds on one thread (Linux).
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks._common.report import mean_and_spread, print_header, print_row, timed
from benchmarks._common.rivals import changed, tuned_refit
from benchmarks._common.synthetic import BATCH_SIZE, SyntheticFeatures
from benchmarks._common.tables import joined
from benchmarks.llboost.scale import alone
from benchmarks.llboost.scale_steps import (
    TEST,
    TRAIN,
    VALIDATION,
    Bench,
    Size,
    describe,
)
from skboost import LLBoostClassifier

SIZES = {
    "tenth": Size(20_000, 8000, 1024, 500, None, 0.86),
    "medium": Size(200_000, 8000, 1024, 500, None, 0.86),
    "tenfold": Size(2_000_000, 8000, 1024, 500, None, 0.86),
    "imagenet": Size(1_281_167, 50_000, 2048, 1000, None, 0.86),
}


def write_rows(size, path):
    source = SyntheticFeatures(size.n_features, size.n_classes, size.accuracy)
    with path.open("wb") as file:
        for X, _ in source.batches(size.n_train, TRAIN):
            X.tofile(file)


@contextmanager
def watching_memory():
    """Yield a list of the resident bytes of this process, less the pages of files."""
    process, readings, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            memory = process.memory_info()
            readings.append(memory.rss - memory.shared)

    threading.Thread(target=watch).start()
    try:
        yield readings
    finally:
        done.set()


def boost(size, path, device, shifted, cpu_time):
    """Return the cells of one row of the table."""
    bench, floor = Bench(size, device), 0.0
    if cpu_time:
        threadpool_limits(1)
        bench.clock = time.thread_time
    rows = np.memmap(path, np.float32, "r", shape=(size.n_train, size.n_features))
    blocks = np.array_split(rows, -(-len(rows) // BATCH_SIZE))
    for block in blocks:
        block = bench.xp.array(block)
        start = bench.clock()
        block.T @ block
        floor += bench.clock() - start

    new = bench.source.sample(size.n_val, VALIDATION, shifted)
    model = LLBoostClassifier(bench.head, protect=rows, device=device)
    with watching_memory() as readings:
        start = bench.clock()
        model.fit(*new)
        seconds = bench.clock() - start
    flips = sum(np.sum(model.predict(X) != bench.head.predict(X)) for X in blocks)
    test = bench.source.sample(10_000, TEST, shifted)
    return (
        f"{seconds:.1f}",
        f"{floor:.2f}",
        f"{seconds / floor:.1f}",
        f"{max(readings) / 1e9:.2f}",
        flips,
        f"{changed(model, bench.head, bench.source.sample(10_000, TEST)[0]):.1f}",
        f"{100 * bench.head.score(*test):.1f} to {100 * model.score(*test):.1f}",
    )


def beside_a_refit(seed):
    """Yield for each model its accuracy on both domains, its changes and time."""
    source, seeds = SyntheticFeatures(256, 100, 0.86), 3 * seed + np.arange(3)
    old, new = source.sample(20_000, seeds[0]), source.sample(2000, seeds[1], True)
    tests = [source.sample(10_000, seeds[2], shifted) for shifted in (True, False)]
    head = LogisticRegression(max_iter=1000).fit(*old)
    for model, rows in (
        (head, old),
        (LLBoostClassifier(FrozenEstimator(head), protect=old[0]), new),
        (tuned_refit(head, old, new), joined(old, new)),
    ):
        seconds = timed(model.fit, *rows)[1]
        flips = np.sum(model.predict(old[0]) != head.predict(old[0]))
        scores = (100 * model.score(*test) for test in tests)
        yield *scores, flips, changed(model, head, tests[1][0]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--refit", action="store_true", help="compare with a refit")
    parser.add_argument("--cpu-time", action="store_true", help="and use one thread")
    kinds = "alike", "shifted"
    parser.add_argument("--new-rows", nargs="*", choices=kinds, default=kinds)
    options = parser.parse_args()
    print(f"Synthetic features, on {alone(describe, options.device)}.")
    names = (
        "seconds",
        "floor, s",
        "x floor",
        "peak, GB",
        "flips",
        "unseen changed, %",
        "test, %",
    )
    print_header("size", "new rows", *names)
    for size in map(SIZES.get, options.sizes):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(size, path := Path(folder, "rows"))
            for kind in options.new_rows:
                how = options.device, kind == "shifted", options.cpu_time
                print_row(size, kind, *alone(boost, size, path, *how))
    if options.refit:
        names = "flips", "unseen changed, %", "seconds"
        print_header("model", "shifted, %", "old domain, %", *names)
        runs = np.array([list(beside_a_refit(seed)) for seed in range(3)])
        for name, run in zip(
            ("head", "LLBoost", "refit"), runs.transpose(1, 2, 0), strict=True
        ):
            print_row(name, *(mean_and_spread(values, ".1f") for values in run))


if __name__ == "__main__":
    main()
