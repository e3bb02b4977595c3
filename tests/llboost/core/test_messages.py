"""A head is never kept in silence, and what the warning names does help."""

import threading
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from problems import SOLVERS, boost, booster_for, fit_head, make_data
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skboost import LLBoostRegressor
from skboost._llboost.linear.convex.solver import ConvexSolver
from skboost.exceptions import HeadKeptWarning


def noise(kind, **sizes):
    data = make_data(kind, **sizes)
    return replace(data, y_val=np.random.default_rng(1).permutation(data.y_val))


def timestamped():
    data = make_data("regression", n_train=100, n_val=200)
    data.y_val[:] += 3 * data.X_val[:, 1]
    return data.map_rows(lambda X: np.c_[1.7e9 + 1e6 * X[:, 0], X[:, 1:]])


def tall(kind="regression"):
    return lambda: make_data(kind, 60, 200)


def binary():
    return make_data("binary")


# The data, the parameters, the status, words of the warning, and what they ask for.
ROOM, TINY, RANDOM = "no_direction", {"gamma": 1e-300}, {"solver": "random"}
CASES = [
    (tall(), {}, ROOM, "give max_drift", {"max_drift": 1.0}),
    (tall(), {}, ROOM, "a rank below 51", {"rank": 40}),
    (tall(), {"rank": 60}, ROOM, "rank=None with", {"rank": None, "max_drift": 1.0}),
    (tall(), {"max_drift": 0}, ROOM, r"give a max_drift above 0\.", {"max_drift": 1}),
    (timestamped, {}, ROOM, "kernel='laplacian'", {"kernel": "laplacian"}),
    (tall("binary"), {"preserve": "outputs"}, ROOM, "'labels'", {"preserve": "labels"}),
    (binary, TINY, "no_gain", "gamma='auto'", {"gamma": "auto"}),
    (binary, TINY | RANDOM, "no_gain", "'convex'", {"solver": "convex", "gamma": 1.0}),
    (binary, {"scoring": lambda *_: np.nan}, "no_gain", "NaN", {"scoring": None}),
    (binary, RANDOM | {"gamma": 1e12}, "rounding", "lower gamma", {"gamma": 1.0}),
]


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(("make", "parameters", "status", "words", "changes"), CASES)
def test_following_the_warning_gives_a_patch(make, parameters, status, words, changes):
    head = fit_head(data := make())
    with pytest.warns(HeadKeptWarning, match=words) as caught:
        model = boost(head, data, **parameters)
    assert (model.status_, len(caught)) == (status, 1)
    assert not model.perturbation_.any()
    assert boost(head, data, **parameters | changes).perturbation_.any()


@pytest.mark.parametrize(
    "data",
    [
        make_data("regression", n_val=4),
        make_data("multiclass", n_val=4),
        noise("regression", n_val=12),
    ],
)
def test_weak_evidence_asks_for_rows_and_costs_one_search(data, monkeypatch):
    searches, learn = [], ConvexSolver.learn
    monkeypatch.setattr(ConvexSolver, "learn", lambda s: searches.append(s) or learn(s))
    with pytest.warns(HeadKeptWarning, match=r"[Mm]ore rows are needed") as caught:
        assert boost(fit_head(data), data).status_ == "weak_evidence"
    assert "gamma" not in str(caught[0].message)
    assert len(searches) == 1


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.filterwarnings("error")
def test_a_gamma_of_zero_needs_no_warning(solver):
    data = make_data("binary")
    assert boost(fit_head(data), data, gamma=0, solver=solver).status_ == "zero_gamma"


def test_warnings_point_at_the_callers_line():
    data = make_data("regression", n_train=100)
    search = GridSearchCV(make_pipeline(LLBoostRegressor()), {}, cv=2)
    with pytest.warns(HeadKeptWarning) as caught:
        search.fit(data.X, data.y)
    assert {warning.filename for warning in caught} == {__file__}


def test_no_thread_sees_a_filter_of_ours():
    data = make_data("multiclass").map_rows(lambda X: pd.DataFrame(X).add_prefix("x"))
    model = booster_for(FrozenEstimator(fit_head(data)), protect=data.X)
    before, seen = set(warnings.filters), set()

    def watch(frame, event, argument):
        seen.update(warnings.filters)

    threading.setprofile(watch)
    thread = threading.Thread(target=model.fit, args=(data.X_val, data.y_val))
    thread.start(), thread.join(), threading.setprofile(None)
    assert model.status_ == "boosted"
    # scikit-learn's check_array and type_of_target set those for a moment.
    assert {f[2] for f in seen - before} <= {
        np.exceptions.ComplexWarning,
        np.exceptions.VisibleDeprecationWarning,
    }
    assert set(warnings.filters) == before
