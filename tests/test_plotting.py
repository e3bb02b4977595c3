"""The displays draw what the estimators hold, and follow scikit-learn's conventions."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetRegressor
from skorch.dataset import ValidSplit

from skboost import (
    FeatureSubspace,
    LLBoostClassifier,
    LLBoostRegressor,
    StarEnsembleRegressor,
)
from skboost.datasets import make_gaussian_regression
from skboost.plotting import (
    ChangeRateDisplay,
    GammaSearchDisplay,
    SpectrumDisplay,
    StarHistoryDisplay,
    StarWeightsDisplay,
)

DATA = make_gaussian_regression(n_train=20, n_val=60, n_features=50, random_state=0)
X, Y = DATA.X_val, DATA.y_val


def boosted(**parameters):
    model = LLBoostRegressor(random_state=0, **parameters)
    return model.fit(DATA.X_train, DATA.y_train, X_val=X, y_val=Y)


def star(net=None, **parameters):
    settings = {"n_members": 2, "epochs_per_member": 3, "star_epochs": 2} | parameters
    return StarEnsembleRegressor(net, random_state=0, **settings).fit(X, Y)


def held_back():
    return boosted(holdout=DATA.X_test[:200], max_drift=0.3, max_change_rate=0.2)


MAKERS = {
    ChangeRateDisplay: held_back,
    SpectrumDisplay: boosted,
    GammaSearchDisplay: boosted,
    StarHistoryDisplay: star,
    StarWeightsDisplay: star,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_the_conventions(kind):
    model = MAKERS[kind]()
    display = kind.from_estimator(model)
    assert display.figure_ is display.ax_.figure
    assert display.ax_.get_xlabel()
    assert display.ax_.get_ylabel()

    figure, ax = plt.subplots()
    assert display.plot(ax, color="red", lw=3, label="mine") is display
    assert (display.ax_, display.figure_) == (ax, figure)
    assert "mine" in ax.get_legend_handles_labels()[1]
    figure.canvas.draw()

    search = GridSearchCV(make_pipeline(clone(model)), {}, cv=2).fit(X[:30], Y[:30])
    assert kind.from_estimator(FrozenEstimator(search), ax=ax).ax_ is ax
    with pytest.raises(NotFittedError):
        kind.from_estimator(clone(model))
    with pytest.raises(ValueError, match=r"needs a fitted .* got Ridge"):
        kind.from_estimator(Ridge().fit(X, Y))


def test_the_spectrum_and_its_rank():
    values = np.linalg.svd(np.column_stack([DATA.X_train, np.ones(20)]))[1]
    subspace, model = FeatureSubspace.from_array(DATA.X_train), boosted(rank=0.7)
    for display in (
        SpectrumDisplay.from_estimator(model),
        SpectrumDisplay.from_subspace(subspace, rank=0.7, intercept=True),
    ):
        assert_allclose(
            display.line_.get_xydata().T, [range(1, 21), values / values[0]]
        )
        assert display.rank_line_.get_xdata()[0] == model.rank_
        share = np.sum(values[: model.rank_] ** 2) / np.sum(values**2)
        assert f"{share:.2%}" in display.rank_line_.get_label()
    assert SpectrumDisplay.from_subspace(subspace).rank_line_ is None


def test_a_missing_spectrum_names_the_remedy():
    model = LLBoostClassifier(preserve="labels", gamma=0.1).fit(X, Y > 0)
    with pytest.raises(ValueError, match="from_subspace"):
        SpectrumDisplay.from_estimator(model)
    with pytest.raises(TypeError, match="from_array"):
        SpectrumDisplay.from_subspace(X)
    with pytest.raises(ValueError, match="rank must be"):
        SpectrumDisplay.from_subspace(FeatureSubspace.from_array(X), rank=1.5)
    with pytest.raises(ValueError, match="all zero"):
        SpectrumDisplay.from_subspace(FeatureSubspace.from_array(0 * X))


def test_the_convex_search_shows_both_curves():
    model = boosted()
    display, table = GammaSearchDisplay.from_estimator(model), model.search_results_
    for name in ("validation", "out_of_fold"):
        expected = table["gamma"][1:], table[f"{name}_score"][1:]
        assert_allclose(getattr(display, f"{name}_line_").get_data(), expected)
    assert display.baseline_line_.get_ydata()[0] == model.baseline_score_
    assert display.chosen_line_.get_xdata()[0] == model.gamma_
    assert display.ax_.get_ylabel() == "Negative mean squared error"


def test_a_search_without_folds_or_without_a_step():
    random = GammaSearchDisplay.from_estimator(boosted(solver="random"))
    assert random.out_of_fold_line_ is None
    kept = GammaSearchDisplay.from_estimator(boosted(gamma=0))
    kept.figure_.canvas.draw()
    assert kept.chosen_line_ is None
    assert "kept" in kept.baseline_line_.get_label()


@pytest.mark.parametrize("members", ["snapshot", "independent"])
def test_the_history_marks_where_members_end(members):
    net = NeuralNetRegressor(lambda: torch.nn.Linear(50, 1), train_split=ValidSplit(3))
    model = star(net, members=members)
    display = StarHistoryDisplay.from_estimator(model)
    for name, key in ("train", "train_loss"), ("valid", "valid_loss"), ("lr", "lr"):
        drawn = getattr(display, f"{name}_line_").get_ydata()
        assert_array_equal(drawn, [record[key] for record in model.history_])
    losses = [model.history_[epoch]["train_loss"] for epoch in (2, 5)]
    assert_array_equal(display.snapshots_.get_data(), [[3, 6], losses])


@pytest.mark.parametrize(("star_epochs", "last"), [(2, "star"), (0, "1")])
def test_the_weights_name_the_star_net(star_epochs, last):
    model = star(star_epochs=star_epochs, weights="exact")
    display = StarWeightsDisplay.from_estimator(model)
    assert_allclose([bar.get_height() for bar in display.bars_], model.weights_)
    assert display.ax_.get_xticklabels()[-1].get_text() == last


def test_frozen_members_alone_have_no_history():
    model = star(members=[FrozenEstimator(Ridge().fit(X, Y))], star_epochs=0)
    with pytest.raises(ValueError, match="train no net"):
        StarHistoryDisplay.from_estimator(model)


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        StarWeightsDisplay(weights=[1.0]).plot()


def test_importing_loads_no_extra():
    program = (
        "import sys, skboost, skboost.datasets, skboost.plotting, skboost.theory;"
        "print({'cupy', 'dask', 'matplotlib', 'skorch', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"set()"


def test_the_path_goes_from_the_model_to_the_patch_without_a_limit():
    model = held_back()
    display = ChangeRateDisplay.from_estimator(model)
    free = boosted(holdout=model.holdout, max_drift=0.3)
    gain = free.best_score_ - free.baseline_score_
    assert_allclose(
        display.line_.get_xydata()[[0, -1]], [[0, 0], [free.change_rate_, gain]]
    )
    assert display.marker_.get_xdata()[0] == model.change_rate_ < free.change_rate_
    assert display.limit_line_.get_xdata()[0] == 0.2
    assert ChangeRateDisplay.from_estimator(free).limit_line_ is None
    with pytest.raises(ValueError, match="holdout"):
        ChangeRateDisplay.from_estimator(boosted())
