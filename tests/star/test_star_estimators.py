"""Star ensembles in scikit-learn's meta-estimators, in parallel, and in pickles."""

import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client
from joblib import parallel_config
from nets import (
    LABELS,
    QUICK,
    VALUES,
    X,
    classification_net,
    classifier,
    regression_net,
    regressor,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, ensemble
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.dataset import ValidSplit
from torch import nn

BOTH = pytest.mark.parametrize(
    ("model", "y"), [(regressor(), VALUES), (classifier(), LABELS)], ids=["reg", "clf"]
)


@BOTH
def test_grid_search_in_a_pipeline(model, y):
    pipeline = make_pipeline(StandardScaler(), model)
    step = pipeline.steps[-1][0]
    grid = {f"{step}__n_members": [1, 3], f"{step}__estimator__lr": [1e-7, 0.03]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(100 * X, y)
    best = search.best_estimator_[-1]
    assert best.history_[0]["lr"] == 0.03
    assert len(best.estimators_) == best.n_members + 1
    assert search.best_score_ > 0.7


@BOTH
@pytest.mark.parametrize("name", ["Bagging", "Voting", "Stacking"])
def test_meta_ensembles(name, model, y):
    kind = getattr(ensemble, name + ("Regressor" if y is VALUES else "Classifier"))
    if name == "Bagging":
        outer = kind(model, n_estimators=2, random_state=0)
    else:
        outer = kind([("a", model), ("b", clone(model).set_params(random_state=1))])
    assert outer.fit(X, y).score(X, y) > 0.8


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing", "dask"])
# Python 3.12 warns of any fork in a process with threads.
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_one_seed_fixes_the_result_for_any_n_jobs(backend):
    net = regression_net(module__dropout=0.2)
    models = [
        regressor(net, members="independent"),
        regressor(net, cv=3),
        regressor().set_params(
            estimator=None,
            members="independent",
            cv=2,
            **QUICK | {"n_members": 3, "epochs_per_member": 1},
        ),
    ]
    with ExitStack() as stack:
        if backend == "dask":
            options = {"n_workers": 1, "threads_per_worker": 2, "processes": False}
            stack.enter_context(Client(dashboard_address=None, **options))
        for model in models:
            expected = model.fit(X, VALUES).predict(X)
            with parallel_config(backend):
                model.set_params(n_jobs=2).fit(X, VALUES)
            assert_array_equal(model.predict(X), expected)
            model.set_params(n_jobs=1, random_state=1).fit(X, VALUES)
            assert not np.allclose(model.predict(X), expected)


@pytest.mark.parametrize("own", [True, False])
@BOTH
def test_tensors_under_array_api_dispatch(model, y, own):
    model = clone(model).set_params(cv=KFold(2), **QUICK)
    model = model if own else model.set_params(estimator=None, n_outputs_param=None)
    y = y if y is VALUES else np.unique(y, return_inverse=True)[1]
    data = X, y, 1 + (X[:, 0] > 0)
    expected = clone(model).fit(*data)
    with config_context(array_api_dispatch=True):
        predicted = model.fit(*map(torch.tensor, data)).predict(torch.tensor(X))
    assert_array_equal(predicted, expected.predict(X))
    assert model.oof_score_ == expected.oof_score_


def test_a_search_routes_weights_and_groups():
    model = regressor(cv=GroupKFold(2))
    given = {"sample_weight": 1 + (X[:, 0] > 0), "groups": np.arange(len(X)) % 7}
    expected = clone(model).fit(X, VALUES, **given)
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=True, groups=True)
        model.set_score_request(sample_weight=False)
        search = GridSearchCV(model, {}, cv=2).fit(X, VALUES, **given)
    assert_array_equal(search.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"members": "independent"},
        {"members": "independent", "n_jobs": 2},
        {"cv": 2, "n_jobs": 2, "epochs_per_member": 1},
    ],
)
def test_one_progress_bar_over_all_epochs(settings, capsys):
    regressor(regression_net(verbose=1), **settings).fit(X, VALUES)
    assert capsys.readouterr() == ("", "")
    regressor(verbose=1, **settings).fit(X, VALUES)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "12/12" in err.split("\r")[-1]


def test_members_from_an_absent_gpu_predict_on_the_cpu():
    model = regressor().fit(X, VALUES)
    expected = model.predict(X)
    for member in model.estimators_:
        member.device = "cuda:99"
    assert_array_equal(model.predict(X), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
@pytest.mark.parametrize("members", ["snapshot", "independent"])
@pytest.mark.parametrize("y", [VALUES, LABELS], ids=["reg", "clf"])
def test_gpu_fit_matches_the_cpu_and_loads_without_a_gpu(y, members):
    def fit(device):
        module = torch.nn.Linear(4, 1 if y is VALUES else 3)
        torch.nn.init.zeros_(module.weight), torch.nn.init.zeros_(module.bias)
        if y is VALUES:
            return regressor(regression_net(module, device=device), members=members)
        return classifier(classification_net(module, device=device), members=members)

    state = torch.cuda.get_rng_state()
    model, on_cpu = (fit(device).fit(X, y) for device in ("cuda", "cpu"))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_allclose(model.weights_, on_cpu.weights_, atol=1e-3)
    score = subprocess.check_output(
        [
            sys.executable,
            "-c",
            "import pickle, sys; m, X, y = pickle.load(sys.stdin.buffer); "
            "print(m.score(X, y))",
        ],
        input=pickle.dumps((model, X, y)),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert float(score) == pytest.approx(on_cpu.score(X, y), abs=0.01)


def generator_states():
    numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    return random.getstate(), numpy_state, torch.get_rng_state().tolist()


@pytest.mark.parametrize("members", ["snapshot", "independent"])
@pytest.mark.parametrize("seed", [0, None])
def test_the_net_the_data_and_the_generators_are_left_as_found(members, seed):
    module = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 1), nn.Dropout())
    net, rows = regression_net(module, train_split=ValidSplit(0.2)), np.float32(X)
    weight, states = module[1].weight.clone(), generator_states()
    regressor(net, members=members, random_state=seed).fit(rows, VALUES).predict(rows)
    assert torch.equal(module[1].weight, weight)
    assert generator_states() == states
    assert_array_equal(rows, np.float32(X))
    assert not net.initialized_


@pytest.mark.parametrize("kind", ["default", "own", "frozen"])
def test_predict_touches_no_global_generator(kind, monkeypatch):
    model = regressor(cv=2)
    if kind == "default":
        model.set_params(estimator=None, **QUICK)
    elif kind == "frozen":
        net = regression_net(verbose=0).fit(np.float32(X), np.float32(VALUES[:, None]))
        model.set_params(members=[FrozenEstimator(net)])
    states = generator_states()
    expected = model.fit(X, VALUES).predict(X)
    # Putting a state back would undo the draws that other threads made meanwhile.
    for module, name in (
        (random, "setstate"),
        (np.random, "set_state"),
        (torch, "set_rng_state"),
    ):
        monkeypatch.delattr(module, name)
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal([*pool.map(model.predict, [X] * 4)], [expected] * 4)
    assert generator_states() == states


def test_a_fit_that_raises_changes_nothing():
    model, frame = regressor(), pd.DataFrame(X[:, :2], columns=["a", "b"])
    with pytest.raises(FloatingPointError):
        model.fit(frame, 1e30 * VALUES)
    assert vars(model).keys() == vars(regressor()).keys()
    expected = model.set_params(cv=2).fit(X, VALUES).predict(X), model.oof_score_
    with pytest.raises(FloatingPointError):
        model.fit(frame, 1e30 * VALUES)
    assert_array_equal(model.predict(X), expected[0])
    assert model.oof_score_ == expected[1]


def test_a_missing_extra_is_named(monkeypatch):
    model = regressor()
    monkeypatch.setitem(sys.modules, "skorch", None)
    with pytest.raises(ImportError, match="'torch' extra"):
        model.fit(X, VALUES)
