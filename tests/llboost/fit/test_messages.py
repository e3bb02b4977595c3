"""A head is never kept in silence, and the advice that comes instead works."""

import ast
import re
import threading
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from problems import SOLVERS, boost, booster_for, fit_head, make_data
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from skboost import LLBoostRegressor
from skboost._llboost.fit import messages as advice
from skboost.exceptions import HeadKeptWarning


def noise(kind, **sizes):
    data = make_data(kind, **sizes)
    return replace(data, y_val=np.random.default_rng(1).permutation(data.y_val))


def timestamped():
    data = make_data("regression", n_train=100, n_val=200)
    data.y_val[:] += 3 * data.X_val[:, 1]
    return data.map_rows(lambda X: np.c_[1.7e9 + 1e6 * X[:, 0], X[:, 1:]])


def close_to_right():
    data = make_data("binary")
    return replace(data, y_val=fit_head(data).predict(data.X_val))


CASES = {
    "tall": (lambda: make_data("regression", 60, 200), {}, "no_direction"),
    "tall noise": (lambda: noise("regression", n_train=99), {}, "no_direction"),
    "timestamp": (timestamped, {}, "no_direction"),
    "outputs": (
        lambda: make_data("binary", 60),
        {"preserve": "outputs"},
        "no_direction",
    ),
    "few rows": (lambda: make_data("regression", n_val=4), {}, "weak_evidence"),
    "few labels": (lambda: make_data("multiclass", n_val=4), {}, "weak_evidence"),
    "noise": (lambda: noise("regression", n_val=12), {}, "weak_evidence"),
    "tiny gamma": (lambda: make_data("regression"), {"gamma": 1e-300}, "no_gain"),
    "tiny labels": (lambda: make_data("binary", 60), {"gamma": 1e-300}, "no_gain"),
    "all right": (close_to_right, {"gamma": 1.0}, "no_gain"),
    "unlucky": (close_to_right, {"solver": "random"}, "no_gain"),
    "tiny draws": (
        lambda: make_data("binary"),
        {"solver": "random", "gamma": 1e-300},
        "no_gain",
    ),
    "nan": (lambda: make_data("binary"), {"scoring": lambda *_: np.nan}, "no_gain"),
    "huge": (
        lambda: make_data("multiclass"),
        {"solver": "random", "gamma": 1e12},
        "rounding",
    ),
}


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(
    ("case", "tried"),
    [(c, t) for c in CASES for t in (True, False) if t or c != "tall noise"],
)
def test_following_the_advice_gives_a_boosted_model(case, tried, monkeypatch):
    monkeypatch.setattr(advice, "SMALL_JOB", 1e9 * tried)
    make, parameters, status = CASES[case]
    data = make()
    head = fit_head(data)
    with pytest.warns(HeadKeptWarning) as caught:
        model = boost(head, data, **parameters)
    assert (model.status_, len(caught)) == (status, 1)
    assert not model.perturbation_.any()

    text = re.search(r"Try (.*?), which", str(caught[0].message))[1]
    call = ast.parse(f"f({text})", mode="eval").body
    changes = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    model = boost(head, data, **parameters | changes)
    assert model.status_ == "boosted"
    assert model.perturbation_.any()


def test_no_advice_is_given_where_none_would_work():
    data = close_to_right()
    head = RidgeClassifier().fit(data.X, data.y)
    with pytest.warns(HeadKeptWarning, match="No other setting"):
        boost(head, data, {"y_val": head.predict(data.X_val)}, gamma=1.0)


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
    with pytest.warns(UserWarning, match="already fitted") as more:
        LLBoostRegressor(fit_head(data), gamma=0, rank=0).fit(data.X, data.y)
    assert {warning.filename for warning in [*caught, *more]} == {__file__}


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
