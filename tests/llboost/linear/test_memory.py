"""Large jobs: files read in blocks, many classes, and jobs that cannot fit."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import (
    SOLVERS,
    boost,
    booster_for,
    fit_head,
    make_data,
    mapped,
    peak_of,
    set_everywhere,
)
from scipy import sparse
from sklearn.frozen import FrozenEstimator

from skboost import FeatureSubspace, LLBoostClassifier, LLBoostRegressor, make_head
from skboost._utils import backend, blocks


@pytest.fixture
def small_blocks(monkeypatch):
    set_everywhere(monkeypatch, "BLOCK_ENTRIES", 2**14)


def set_memory(monkeypatch, n_bytes):
    memory = SimpleNamespace(total=n_bytes)
    monkeypatch.setattr(backend.psutil, "virtual_memory", lambda: memory)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", ["float32", "float16", "int16"])
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [("multi-output", {}), ("multiclass", {"solver": "random", "preserve": "outputs"})],
)
def test_a_mapped_file_is_read_in_blocks(kind, parameters, dtype, tmp_path):
    data = make_data(kind, n_train=100).map_rows(lambda X: (4 * X).astype(dtype))
    rows = np.tile(data.X, (800, 1))
    model = booster_for(
        FrozenEstimator(fit_head(data)), rank=5, gamma=0.3, **parameters
    )
    model.set_params(protect=rows).fit(data.X_val, data.y_val)
    expected, drift = model.perturbation_, model.train_drift_

    model.set_params(protect=mapped(tmp_path, rows))
    peak = peak_of(model.fit, mapped(tmp_path, data.X_val), data.y_val)

    assert peak < rows.size  # in bytes: less than a mask of the rows
    assert expected.any()
    assert_allclose(model.perturbation_, expected, atol=1e-7)
    assert model.train_drift_ == pytest.approx(drift)


@pytest.mark.parametrize("preserve", ["auto", "labels"])
@pytest.mark.parametrize("where", ["X", "X_val"])
@pytest.mark.parametrize("row", [0, 1])  # one that the head is probed on, and one not
def test_nan_in_a_mapped_file_is_found(preserve, where, row, tmp_path):
    data = make_data("multiclass", n_train=100)
    head = fit_head(data)
    getattr(data, where)[row, 0] = np.nan
    with pytest.raises(ValueError, match="contains NaN"):
        boost(head, data.map_rows(lambda X: mapped(tmp_path, X)), preserve=preserve)


@pytest.mark.parametrize("gamma", [0.5, "auto"])
@pytest.mark.parametrize("preserve", ["outputs", "labels"])
def test_blocks_of_rows_do_not_change_the_optimum(preserve, gamma, monkeypatch):
    data = make_data("multiclass", n_train=60)
    settings = {"rank": 5, "gamma": gamma, "preserve": preserve}
    expected = boost(fit_head(data), data, **settings).perturbation_
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 200)
    assert expected.any()
    assert_allclose(
        boost(fit_head(data), data, **settings).perturbation_, expected, atol=1e-5
    )


def many_classes(n_classes, n_rows, n_features):
    rng = np.random.default_rng(0)
    means = rng.normal(size=(n_classes, n_features))
    y = rng.integers(n_classes, size=n_rows)
    X = np.float32(means[y] + 1.5 * rng.normal(size=(n_rows, n_features)))
    coef = np.float32(means + 0.5 * rng.normal(size=means.shape)) / 3
    return make_head(coef, classes=np.arange(n_classes)), X, y


def estimate(model, X, y, monkeypatch):
    """Find the least memory, to a tenth, in which a fit is not refused."""
    n_bytes = 1e5
    while True:
        set_memory(monkeypatch, n_bytes)
        try:
            return n_bytes, peak_of(model.fit, X, y)
        except MemoryError:
            n_bytes *= 1.1


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_thousand_classes_need_few_copies_of_the_outputs(solver):
    head, X, y = many_classes(1000, 3300, 40)
    model = LLBoostClassifier(
        head,
        protect=FeatureSubspace.from_array(X[:300]),
        solver=solver,
        gamma=0.5,
        rank=10,
        **{"n_candidates": 200} if solver == "random" else {},
        random_state=0,
    )
    assert peak_of(model.fit, X[300:], y[300:]) < 5 * (8 * 1000 * 3000)
    assert model.best_score_ > model.baseline_score_


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("sizes", "parameters"),
    [
        (
            (100, 2000, 30),
            {"solver": "random", "preserve": "outputs", "n_candidates": 10},
        ),
        ((100, 1000, 30), {"preserve": "outputs", "scoring": "neg_log_loss"}),
        ((3, 3000, 100), {"preserve": "labels"}),
        ((3, 100, 5000), {"rank": None}),
    ],
)
def test_the_estimate_is_near_the_peak(sizes, parameters, monkeypatch):
    head, X, y = many_classes(*sizes)
    settings = {"gamma": 0.01, "rank": 5} | parameters
    model = LLBoostClassifier(head, protect=X[::2], **settings)
    y[::7] = 0  # so that there is something to learn
    n_bytes, peak = estimate(model, X[1::2], y[1::2], monkeypatch)
    assert 0.5 < n_bytes / peak < 1.5


def test_a_job_that_cannot_fit_is_refused_before_its_rows_are_read(
    tmp_path, monkeypatch
):
    set_memory(monkeypatch, 24e9)
    shape = 1_281_167, 256
    rows = np.memmap(tmp_path / "holes", np.float32, "w+", shape=shape)
    rows[1] = np.nan  # a pass over the rows would stop here
    head, X, y = many_classes(1000, 3000, 256)
    with pytest.raises(MemoryError, match=r"1,281,167 protected.*convex") as error:
        LLBoostClassifier(head, protect=rows, solver="random").fit(X, y)
    size = re.search(r"about ([\d.]+) GB, and 'cpu' has 24.0 GB", str(error.value))
    assert 50 < float(size[1]) < 500


def test_too_many_rows_of_too_many_features_are_refused(monkeypatch):
    set_memory(monkeypatch, 24e9)
    X = sparse.eye_array(100_000, 200_000, format="csr")
    model = LLBoostRegressor(make_head(np.zeros(200_000)))
    with pytest.raises(MemoryError, match=r"100,000 rows of 200,000 features.*fewer"):
        FeatureSubspace.from_array(X)
    with pytest.raises(MemoryError, match="Protect fewer rows"):
        model.set_params(protect=X).fit(X[:9], np.ones(9))
    with pytest.raises(MemoryError, match="Use fewer new rows"):
        model.set_params(protect=X[:9]).fit(X, np.ones(100_000))


def test_tall_rows_of_low_rank_are_not_taken_for_a_job_that_keeps_labels(monkeypatch):
    head, X, y = many_classes(300, 600, 30)
    rng = np.random.default_rng(0)
    rows = np.float32(rng.normal(size=(30_000, 4)) @ rng.normal(size=(4, 30)))
    set_memory(monkeypatch, 1.5e8)
    model = LLBoostClassifier(head, protect=rows, gamma=1.0, scoring="neg_log_loss")
    assert (model.fit(X, y).status_, model.preserve_) == ("boosted", "outputs")
    model.set_params(protect=rows + rng.normal(size=rows.shape))
    assert peak_of(model.fit, X, y) < 1.5e8
    assert (model.status_, model.preserve_) == ("boosted", "labels")


@pytest.mark.parametrize(("limit", "expected"), [("max\n", 24e9), ("2000000\n", 2e6)])
def test_a_containers_limit_counts(limit, expected, tmp_path, monkeypatch):
    set_memory(monkeypatch, 24e9)
    (tmp_path / "limit").write_text(limit)
    monkeypatch.setattr(backend, "MEMORY_LIMITS", [tmp_path / "no", tmp_path / "limit"])
    assert backend.cpu_backend(0).memory == expected


def test_sparse_rows_keep_their_labels_without_a_dense_square():
    rng = np.random.default_rng(0)
    X = sparse.random_array((6000, 5000), density=0.004, random_state=rng, format="csr")
    truth = rng.normal(size=(3, 5000))
    head = make_head(truth + 2 * rng.normal(size=truth.shape), classes=[0, 1, 2])
    y = (X @ truth.T).argmax(axis=1)
    model = LLBoostClassifier(head, protect=X[:3000], preserve="labels")
    assert peak_of(model.fit, X[3000:5500], y[3000:5500]) < 8 * 5000**2 / 3
    assert (model.predict(X[:3000]) == head.predict(X[:3000])).all()
    assert model.score(X[5500:], y[5500:]) > head.score(X[5500:], y[5500:]) + 0.02


def test_memory_is_linear_in_the_classes():
    rng, n_classes = np.random.default_rng(0), 4000
    head = make_head(rng.normal(size=(n_classes, 8)), 0.0, np.arange(n_classes))
    old, X = rng.normal(size=(2, 6, 8))
    model = LLBoostClassifier(head, protect=old, preserve="labels", scoring="f1_micro")
    y, first = head.predict(X), np.arange(6) == 0
    y[0] += 1
    peak = peak_of(lambda: model.fit(X, y, must_fix=first))
    assert peak < 4 * n_classes**2  # half of a square of float64
    assert model.predict(X[:1]) == y[0]
