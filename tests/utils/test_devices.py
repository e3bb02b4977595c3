"""The same source runs off the host: on array-api-strict's device1, and on CuPy."""

import pickle
import sys

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import (
    BATCHED,
    KINDS,
    SOLVERS,
    boost,
    booster_for,
    fit_head,
    make_data,
    outputs,
    set_everywhere,
)
from scipy import sparse, stats
from sklearn.frozen import FrozenEstimator
from strict import open_strict

from skboost import FeatureSubspace
from skboost._llboost.linear import problem, screens, subspace, summary
from skboost._utils import backend, blocks, design_matrix


def custom(model, X, y):
    return model.score(X, y)


def collinear(X):
    return X * np.logspace(0, -12, 50)


def uneven(X):
    return X * np.where(np.arange(50) == 0, 50, 1)


LAYOUTS = {
    "wide": ({"n_val": 25}, np.asarray, None),
    "many validation rows": ({}, np.asarray, None),
    "tall, truncated": ({"n_train": 100}, np.asarray, 10),
    "tall": ({"n_train": 100}, np.asarray, 0),
    "sparse": ({"n_val": 25}, sparse.csr_array, None),
    "collinear": ({"n_train": 25}, collinear, None),
    "collinear sparse": (
        {"n_train": 25},
        lambda X: sparse.csr_array(collinear(X)),
        None,
    ),
}
CASES = [
    ("multiclass", "tall", "f1_macro", 1.0),
    ("multiclass", "tall", custom, 1.0),
    *((kind, layout, None, "auto") for kind in KINDS for layout in LAYOUTS),
    *((kind, "wide", name, 1.0) for kind, name in [*BATCHED, ("binary", custom)]),
]


def name_of(case):
    return "-".join(getattr(part, "__name__", str(part)) for part in case)


OPTIONS = [
    {"max_drift": 3.0},
    {"max_drift": 3.0, "convert": sparse.csr_array},
    {"rank": 4, "convert": uneven},
    {"kernel": "laplacian"},
]


def fit_constrained(kind, convert=np.asarray, **parameters):
    data = make_data(kind, n_train=60).map_rows(convert)
    rows = {"must_fix": np.arange(80) < 2, "groups": np.arange(80) // 3}
    return boost(fit_head(data), data, rows, **parameters)


def fit_case(kind, layout, scoring, gamma, **parameters):
    sizes, convert, rank = LAYOUTS[layout]
    data = make_data(kind, **sizes).map_rows(convert)
    head = fit_head(data)
    model = boost(head, data, rank=rank, scoring=scoring, gamma=gamma, **parameters)
    return model, head, data


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_strict_device_matches_numpy(case, solver, monkeypatch):
    monkeypatch.setattr(subspace, "DENSE_ENTRIES", 10)
    monkeypatch.setattr(design_matrix, "SINGLE_PRECISION_ENTRIES", 6000)
    expected = fit_case(*case, solver=solver, n_candidates=50)[0]
    set_everywhere(monkeypatch, "open_backend", open_strict)
    model = fit_case(*case, solver=solver, n_candidates=50)[0]
    assert model.device_ == "device1"
    assert type(model.perturbation_) is np.ndarray
    assert_allclose(model.perturbation_, expected.perturbation_, rtol=1e-4, atol=1e-6)
    for name, column in expected.search_results_.items():
        assert_allclose(model.search_results_[name], column, rtol=1e-4)


@pytest.mark.parametrize("kind", ["multi-output", "binary", "multiclass"])
@pytest.mark.parametrize("parameters", OPTIONS)
def test_constraints_on_the_strict_device_match_numpy(kind, parameters, monkeypatch):
    monkeypatch.setattr(problem, "SMALL_SPARSE_SIDE", 10)
    expected = fit_constrained(kind, **parameters).perturbation_
    set_everywhere(monkeypatch, "open_backend", open_strict)
    model = fit_constrained(kind, **parameters)
    assert model.device_ == "device1"
    assert_allclose(model.perturbation_, expected, rtol=1e-4, atol=1e-5)


def summarise(convert, dtype, layout, **options):
    X = np.random.default_rng(0).normal(size=(5 if layout == "few" else 6000, 20))
    X[:, 1] += 1e9 * X[:, 0] * (layout == "collinear")
    batches = map(convert, np.array_split((10 * X).astype(dtype), 3))
    return FeatureSubspace.from_batches(batches, **options)


STREAMS = [
    (dtype, layout)
    for dtype in ("float32", "float64", "int64")
    for layout in ("few", "many", "collinear")
]


@pytest.mark.parametrize(("dtype", "layout"), STREAMS)
def test_batches_on_the_strict_device_match_numpy(dtype, layout, monkeypatch):
    monkeypatch.setattr(summary, "SINGLE_PRECISION_ENTRIES", 1)
    expected = summarise(np.asarray, dtype, layout).spectrum()
    set_everywhere(monkeypatch, "open_backend", open_strict)
    place = array_api_strict.Device("device1")
    for convert in (np.asarray, lambda X: array_api_strict.asarray(X, device=place)):
        assert_allclose(summarise(convert, dtype, layout).spectrum(), expected, 1e-5)


def fit_summarised(kind, solver, monkeypatch, **parameters):
    """Take the paths of a large job: by class, in blocks, and against a summary."""
    monkeypatch.setattr(screens, "MANY_CLASSES", 3)
    monkeypatch.setattr(screens, "MANY_ROWS", 1)
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 200)
    data = make_data(kind, n_train=60)
    protect, head = FeatureSubspace.from_array(data.X), FrozenEstimator(fit_head(data))
    model = booster_for(head, protect=protect, rank=10, solver=solver, **parameters)
    return model.fit(data.X_val, data.y_val)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_large_jobs_on_the_strict_device_match_numpy(kind, solver, monkeypatch):
    expected = fit_summarised(kind, solver, monkeypatch).perturbation_
    set_everywhere(monkeypatch, "open_backend", open_strict)
    model = fit_summarised(kind, solver, monkeypatch)
    assert model.device_ == "device1"
    assert expected.any()
    assert_allclose(model.perturbation_, expected, rtol=1e-4, atol=1e-6)


@pytest.fixture
def cupy():
    try:
        backend.check_device("cuda")
    except RuntimeError as error:
        pytest.skip(str(error))
    return sys.modules["cupy"]


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_gpu_convex_matches_cpu(case):
    (expected, _, data), (model, _, _) = (
        fit_case(*case, device=d) for d in ("cpu", "cuda")
    )
    assert model.device_ == "cuda:0"
    assert_allclose(
        outputs(model, data.X_test), outputs(expected, data.X_test), atol=1e-3
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_gpu_random_keeps_its_promises(case):
    model, head, data = fit_case(*case, solver="random", device="cuda")
    assert model.device_ == "cuda:0"
    if LAYOUTS[case[1]][2] is None:
        assert_allclose(outputs(model, data.X), outputs(head, data.X), atol=1e-8)


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_gpu_random_follows_the_law_of_the_cpu(kind):
    def scores(name):
        settings = {"solver": "random", "device": name}
        fits = (
            fit_case(kind, "wide", None, 2.0, random_state=s, **settings)
            for s in range(100)
        )
        return [model.best_score_ for model, _, _ in fits]

    assert stats.ttest_ind(scores("cpu"), scores("cuda")).pvalue > 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_inputs_choose_the_gpu_and_leave_a_host_model(library, cupy):
    convert = cupy.asarray
    if library == "torch":
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("This build of torch has no CUDA.")
        convert = lambda array: torch.tensor(array, device="cuda")  # noqa: E731
    data = make_data("multiclass")
    head, on_gpu = fit_head(data), data.map_rows(convert).map_targets(convert)
    model = boost(head, on_gpu)
    assert model.device_ == "cuda:0"
    assert b"cupy" not in pickle.dumps(model)
    expected = outputs(boost(head, data), data.X_test)
    assert_allclose(outputs(model, on_gpu.X_test), expected, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "layout"), STREAMS)
def test_gpu_batches_give_the_summary_of_the_cpu(dtype, layout, cupy, monkeypatch):
    monkeypatch.setattr(summary, "SINGLE_PRECISION_ENTRIES", 1)
    expected = summarise(np.asarray, dtype, layout).spectrum()
    for convert, name in (
        (cupy.asarray, "auto"),
        (cupy.asarray, "cpu"),
        (np.asarray, "cuda"),
    ):
        subspace = summarise(convert, dtype, layout, device=name)
        assert b"cupy" not in pickle.dumps(subspace)
        assert_allclose(subspace.spectrum(), expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("kind", ["multi-output", "multiclass"])
@pytest.mark.parametrize("parameters", OPTIONS)
def test_gpu_constraints_match_the_cpu(kind, parameters):
    expected, model = (
        fit_constrained(kind, device=d, **parameters) for d in ("cpu", "cuda")
    )
    assert model.device_ == "cuda:0"
    assert_allclose(model.perturbation_, expected.perturbation_, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("solver", SOLVERS)
def test_gpu_large_jobs_improve_the_head(solver, monkeypatch):
    model = fit_summarised("multiclass", solver, monkeypatch, device="cuda")
    assert model.device_ == "cuda:0"
    assert model.best_score_ > model.baseline_score_
