"""The three ways to give rows, alone and inside scikit-learn's meta-estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import KINDS, SOLVERS, boost, booster_for, fit_head, make_data, outputs
from sklearn import config_context
from sklearn.base import clone
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from skboost import LLBoostClassifier, LLBoostRegressor


@pytest.mark.parametrize("kind", KINDS)
def test_the_three_ways_agree(kind):
    data = make_data(kind)
    head = clone(fit_head(data))
    split = booster_for(head, validation_fraction=0.75, gamma=2.0).fit(
        data.X_val, data.y_val
    )
    mask = split.validation_mask_
    train, val = ((data.X_val[rows], data.y_val[rows]) for rows in (~mask, mask))
    given = booster_for(head, gamma=2.0).fit(*train, X_val=val[0], y_val=val[1])
    frozen = FrozenEstimator(clone(head).fit(*train))
    protected = booster_for(frozen, protect=train[0], gamma=2.0).fit(*val)

    assert mask.sum() == 60
    assert split.perturbation_.any()
    assert given.validation_mask_ is None
    assert_allclose(given.coef_, split.coef_)
    assert_allclose(protected.coef_, split.coef_)


def test_the_split_is_stratified_and_keeps_copies_together():
    X = np.tile(np.random.default_rng(0).normal(size=(51, 80)), (2, 1))
    y = np.tile(np.repeat([0, 1, 2], [40, 10, 1]), 2)
    weights = np.r_[np.ones(101), 0]
    masks = [
        LLBoostClassifier(random_state=seed).fit(X, y, weights).validation_mask_
        for seed in (0, 1)
    ]
    for mask in masks:
        assert_array_equal(mask[:51], mask[51:])
        assert np.bincount(y[:51][mask[:51]], minlength=3).tolist() == [9, 2, 0]
    assert (masks[0] != masks[1]).any()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("dead_column", [False, True])
def test_with_nothing_to_search_the_head_gets_all_rows(solver, dead_column):
    data = make_data("regression", n_train=200)
    data.X[:, 0] *= not dead_column  # a null space that no validation row enters
    model = LLBoostRegressor(solver=solver, random_state=0)
    with pytest.warns(UserWarning, match=r"a rank below \d+") as caught:
        model.fit(data.X, data.y)
    assert_allclose(model.coef_, Ridge().fit(data.X, data.y).coef_)
    assert_allclose(model.predict(data.X), Ridge().fit(data.X, data.y).predict(data.X))
    assert not model.validation_mask_.any()

    advice = int(str(caught[0].message).split("rank below ")[1].split(".")[0]) - 1
    assert model.set_params(rank=advice).fit(data.X, data.y).rank_ == advice


def test_misleading_setups_are_named():
    data = make_data("regression")
    head, val = fit_head(data), {"X_val": data.X_val, "y_val": data.y_val}
    with pytest.raises(ValueError, match=r"X_val.*protect"):
        LLBoostRegressor(FrozenEstimator(head)).fit(data.X, data.y)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        LLBoostRegressor(head, protect=data.X).fit(data.X_val, data.y_val)
    with pytest.raises(ValueError, match="not both"):
        LLBoostRegressor(FrozenEstimator(head), protect=data.X).fit(
            data.X, data.y, **val
        )
    with pytest.raises(NotFittedError):
        LLBoostRegressor(FrozenEstimator(Ridge()), protect=data.X).fit(data.X, data.y)
    with pytest.raises(ValueError, match=r"already fitted.*FrozenEstimator"):
        LLBoostRegressor(head).fit(data.X, data.y, **val)
    with pytest.raises(ValueError, match="takes no sample_weight"):
        LLBoostRegressor(PLSRegression()).fit(data.X, data.y, np.ones(20))


def test_a_pipeline_transforms_the_validation_rows():
    data = make_data("multiclass").map_rows(lambda X: 100 * X + 7)
    steps = [("scale", StandardScaler()), ("boost", LLBoostClassifier())]
    with config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps, transform_input=["X_val"])
        pipeline.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val)
    scaled = data.map_rows(StandardScaler().fit(data.X).transform)
    expected = boost(fit_head(scaled), scaled)
    assert expected.gamma_ > 0
    assert_allclose(outputs(pipeline, data.X_test), outputs(expected, scaled.X_test))


@pytest.mark.parametrize("routing", [False, True])
def test_weights_reach_every_step_of_the_head(routing):
    data, weights = make_data("regression"), np.arange(1.0, 21)
    scaler = StandardScaler().fit(data.X, sample_weight=weights)
    expected = Ridge().fit(scaler.transform(data.X), data.y, weights)
    with config_context(enable_metadata_routing=routing):
        steps = StandardScaler(), Ridge()
        if routing:
            steps = (step.set_fit_request(sample_weight=True) for step in steps)
        model = LLBoostRegressor(make_pipeline(*steps))
        model.fit(data.X, data.y, weights, X_val=data.X_val, y_val=data.y_val)
    assert_allclose(model.predict(data.X), expected.predict(scaler.transform(data.X)))


def test_weights_reach_the_model_in_a_search():
    data, weights = make_data("regression"), np.arange(1.0, 21)
    search = GridSearchCV(Ridge(), {"alpha": [50]}, cv=2)
    model = LLBoostRegressor(search, gamma=0)
    model.fit(data.X, data.y, weights, X_val=data.X_val, y_val=data.y_val)
    assert_allclose(model.coef_, Ridge(50).fit(data.X, data.y, weights).coef_)


@pytest.mark.parametrize("kind", ["regression", "multiclass"])
def test_grid_search_over_a_frozen_head(kind):
    data = make_data(kind, n_val=200)
    head = fit_head(data)
    model = booster_for(FrozenEstimator(head), protect=data.X)
    grid = {"gamma": [0.0, 0.01, 5.0], "rank": [None, 5, 0.9]}
    search = GridSearchCV(model, grid, cv=3, error_score="raise").fit(
        data.X_val, data.y_val
    )
    assert search.best_params_["gamma"] == 5
    test = data.X_test, data.y_test
    assert search.score(*test) > head.score(*test) + 0.1


def test_grid_search_over_an_unfitted_head_in_a_pipeline():
    data = make_data("regression", n_train=90, n_features=80)
    booster = LLBoostRegressor(Ridge(), validation_fraction=0.5, random_state=0)
    pipeline = Pipeline([("scale", StandardScaler()), ("boost", booster)])
    grid = {
        "boost__gamma": [0, 10],
        "boost__rank": [None, 3],
        "boost__estimator__alpha": [2],
    }
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(data.X, data.y)
    assert search.best_params_["boost__gamma"] == 10
    assert search.best_estimator_[-1].estimator_.alpha == 2


@pytest.mark.parametrize("solver", SOLVERS)
def test_parallel_cross_validation_equals_serial(solver):
    data = make_data("multiclass")
    model = booster_for(FrozenEstimator(fit_head(data)), protect=data.X, solver=solver)
    serial, parallel = (
        cross_val_score(model, data.X_val, data.y_val, cv=3, n_jobs=n) for n in (1, 2)
    )
    assert_array_equal(parallel, serial)


@pytest.mark.parametrize("kind", KINDS)
def test_clone_and_pickle(kind):
    data = make_data(kind)
    model = booster_for(FrozenEstimator(fit_head(data)), protect=data.X)
    expected = outputs(model.fit(data.X_val, data.y_val), data.X_test)
    for twin in (
        pickle.loads(pickle.dumps(model)),
        clone(model).fit(data.X_val, data.y_val),
    ):
        assert_array_equal(outputs(twin, data.X_test), expected)


@pytest.mark.parametrize(
    ("parameters", "text"),
    [({"solver": "random", "gamma": 1.0}, "300/300"), ({}, "gammas")],
)
@pytest.mark.parametrize("kind", ["regression", "binary"])
def test_verbose_shows_a_progress_bar(kind, parameters, text, capsys):
    data = make_data(kind)
    boost(fit_head(data), data, **parameters)
    assert capsys.readouterr() == ("", "")
    boost(fit_head(data), data, verbose=1, **parameters)
    assert text in capsys.readouterr().err


def test_importing_loads_no_extra():
    code = "import sys, skboost; print({'torch', 'skorch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_patched_linear_pipeline_goes_to_skops_and_onnx():
    import skops.io
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx

    X, y = load_digits(return_X_y=True)
    old = X[:300].astype(np.float32)
    model = make_pipeline(MinMaxScaler(), LogisticRegression()).fit(old, y[:300])
    patch = LLBoostClassifier(FrozenEstimator(model), protect=old)
    served = patch.fit(np.roll(X[300:600], 1, axis=1), y[300:600]).estimator_
    assert patch.status_ == "boosted"
    loaded = skops.io.loads(skops.io.dumps(served))
    assert_array_equal(loaded.predict(X), served.predict(X))
    graph = to_onnx(served, old[:1]).SerializeToString()
    labels, _ = InferenceSession(graph).run(None, {"X": old})
    assert_array_equal(labels, model.predict(old))
