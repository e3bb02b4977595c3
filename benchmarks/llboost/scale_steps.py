"""The timed steps of scale.py. Making the features is never part of a time."""

import importlib
import os
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV, KFold

from benchmarks._common.synthetic import SyntheticFeatures
from skboost import FeatureSubspace, LLBoostClassifier, make_head

TRAIN, VALIDATION, TEST = range(3)  # seeds
BASELINE_SECONDS = 5


@dataclass(frozen=True)
class Size:
    n_train: int
    n_val: int
    n_features: int
    n_classes: int
    rank: int | None
    accuracy: float
    batch_sizes: tuple[int, ...] = ()  # that the baseline may choose from

    def __str__(self):
        return (
            f"{self.n_train:,} + {self.n_val:,} rows, {self.n_features:,} features, "
            f"{self.n_classes:,} classes, rank {self.rank}"
        )


@dataclass(frozen=True)
class Run:
    seconds: float
    peaks: list[int]  # in bytes: the host's, then any GPU's
    value: Any
    floor: float = 0.0


class Bench:
    """The features and the head of one size, and a clock, on one device."""

    def __init__(self, size, device):
        self.size, self.device, self.on_gpu = size, device, device == "cuda"
        self.xp = importlib.import_module("cupy" if self.on_gpu else "numpy")
        self.source = source = SyntheticFeatures(
            size.n_features, size.n_classes, size.accuracy, self.xp
        )
        self.head = make_head(source.coef, source.intercept, range(size.n_classes))
        weights = np.column_stack([source.coef, source.intercept])
        self.scale = float(np.linalg.norm(weights) / np.sqrt(weights.shape[1]))
        if self.on_gpu:
            self.gpu_peak = 0
            threading.Thread(target=self.watch_gpu, daemon=True).start()

    def clock(self):
        if self.on_gpu:
            self.xp.cuda.Device().synchronize()
        return time.perf_counter()

    def peaks(self):
        # Unlike getrusage, this starts afresh in a spawned process.
        status = Path("/proc/self/status").read_text()
        host = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        if not self.on_gpu:
            return [host]
        return [host, self.gpu_peak]

    def watch_gpu(self):
        """A fit gives its memory back, so the pool is read while it runs."""
        pool = self.xp.get_default_memory_pool()
        while True:
            self.gpu_peak = max(self.gpu_peak, pool.total_bytes())
            time.sleep(0.005)

    def booster(self, subspace, **parameters):
        return LLBoostClassifier(
            self.head,
            protect=subspace,
            rank=self.size.rank,
            device=self.device,
            random_state=0,
            **parameters,
        )


def describe(device):
    if device == "cpu":
        return f"{os.cpu_count()} CPU cores"
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def summarise(size, device):
    """Stream the training rows. The floor is timed on the same batches as they pass."""
    bench, floor, aside = Bench(size, device), 0.0, 0.0

    def batches():
        nonlocal floor, aside
        left = bench.clock()
        for index, (X, _) in enumerate(bench.source.batches(size.n_train, TRAIN)):
            if index == 0:
                X.T @ X  # the first product starts the library
            start = bench.clock()
            X.T @ X
            floor += bench.clock() - start
            aside += bench.clock() - left
            yield X
            left = bench.clock()

    start = bench.clock()
    subspace = FeatureSubspace.from_batches(batches(), device=device)
    return Run(bench.clock() - start - aside, bench.peaks(), subspace, floor)


def fit(size, device, subspace, parameters):
    """Boost, at "scale" by default; the value is accuracies before and after."""
    bench = Bench(size, device)
    model = bench.booster(subspace, **{"gamma": "scale"} | parameters)
    if bench.on_gpu:  # CuPy compiles each kernel when it first meets it
        toy = Bench(replace(size, n_features=64, n_classes=3, rank=8), device)
        old = FeatureSubspace.from_array(toy.source.sample(1000, TRAIN)[0])
        toy.booster(old, **parameters | {"gamma": 1.0}).fit(
            *toy.source.sample(500, TEST)
        )
    X, y = bench.source.sample(size.n_val, VALIDATION)
    start = bench.clock()
    model.fit(X, y)
    seconds, peaks = bench.clock() - start, bench.peaks()
    right = [
        np.column_stack([each.predict(X) == y for each in (bench.head, model)])
        for X, y in bench.source.batches(max(size.n_val, 10_000), TEST)
    ]
    validation = model.baseline_score_, model.best_score_
    return Run(seconds, peaks, [validation, np.vstack(right).mean(axis=0)])


def search_with_torch(size, device, n_candidates):
    """Time the baseline's candidates alone; the value is how many it really scored.

    Its factorisation is left out, which is in its favour.
    """
    import torch

    from benchmarks._common.torch_search import TorchSearch, held_directions

    bench = Bench(size, device)
    source = bench.source
    held = held_directions(
        next(source.batches(size.n_train, TRAIN))[0], size.rank, device
    )
    validation = source.sample(size.n_val, VALIDATION)
    search = TorchSearch(source.coef, source.intercept, held, *validation)

    def seconds_each(count, batch_size):
        start = bench.clock()
        search(bench.scale, count, batch_size)
        return (bench.clock() - start) / count

    sizes = [n * factor for n in size.batch_sizes for factor in {1, 8**bench.on_gpu}]
    seconds_each(sizes[0], sizes[0])  # to warm up
    each, best = min((seconds_each(2 * n, n), n) for n in sizes)
    count = min(n_candidates, best * max(3, int(BASELINE_SECONDS / each / best)))
    seconds, peaks = n_candidates * seconds_each(count, best), bench.peaks()
    if bench.on_gpu:
        peaks[1] += torch.cuda.max_memory_reserved()
    return Run(seconds, peaks, count)


def search_grid(size, device):
    """Search gamma and rank; the value is the number of passes over protected rows."""
    bench, n_read = Bench(size, device), 0

    def batches():
        nonlocal n_read
        for X, _ in bench.source.batches(size.n_train, TRAIN):
            n_read += len(X)
            yield X

    model = bench.booster(FeatureSubspace.from_batches(batches(), device=device))
    grid = {
        "gamma": bench.scale * np.geomspace(0.25, 4, 5),
        "rank": [size.n_features * sixths // 6 for sixths in range(1, 6)],
    }
    X, y = bench.source.sample(size.n_val, VALIDATION)
    X, start = X.get() if bench.on_gpu else X, bench.clock()
    GridSearchCV(model, grid, cv=KFold(3)).fit(X, y)
    return Run(bench.clock() - start, bench.peaks(), n_read / size.n_train)
