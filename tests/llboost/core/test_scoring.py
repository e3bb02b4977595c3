"""Batched scorers equal scikit-learn's, and all others work too."""

import numpy as np
import pandas as pd
import pytest
from problems import BATCHED, SOLVERS, boost, fit_head, make_data
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import fbeta_score, get_scorer, make_scorer

from skboost._llboost.core.scoring import Scorer

OTHERS = [
    ("multi-output", "neg_median_absolute_error"),
    ("regression", "explained_variance"),
    ("multiclass", "roc_auc_ovr"),
    ("multiclass", "f1_macro"),
    ("binary", "f1"),
    ("multiclass", "matthews_corrcoef"),
    ("binary", make_scorer(fbeta_score, beta=2)),
]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("kind", "scoring"), BATCHED + OTHERS, ids=str)
def test_scores_are_scikit_learns(kind, scoring, solver, monkeypatch):
    if (kind, scoring) in BATCHED:
        monkeypatch.delattr(Scorer, "_call")
    data = make_data(kind)
    data.X_val[:10] = data.X_val[10:20]  # ties, some of them across classes
    head, weights = fit_head(data), np.random.default_rng(0).uniform(0.1, 2, 80)
    settings = {"scoring": scoring, "solver": solver, "gamma": 1.0, "n_candidates": 100}
    model = boost(head, data, {"sample_weight_val": weights}, **settings)

    before, after = (
        get_scorer(scoring)(m, data.X_val, data.y_val, sample_weight=weights)
        for m in (head, model)
    )
    assert after > before
    assert (model.baseline_score_, model.best_score_) == pytest.approx((before, after))
    assert model.search_results_["validation_score"] == pytest.approx([after], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "name"), [("multi-output", "r2"), ("multiclass", "neg_log_loss")]
)
def test_out_of_fold_scores_do_not_depend_on_batching(kind, name):
    data = make_data(kind)
    batched, plain = (
        boost(fit_head(data), data, scoring=scoring).search_results_
        for scoring in (name, get_scorer(name))
    )
    for column in batched:
        assert plain[column] == pytest.approx(batched[column])


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_callable_sees_a_real_model_and_the_users_columns(solver):
    def on_a_subgroup(model, X, y):
        rows = X["x0"] > 0
        return model.score(X[rows], y[rows]) - 1e-4 * np.abs(model.coef_).sum()

    data = make_data("regression").map_rows(lambda X: pd.DataFrame(X).add_prefix("x"))
    model = boost(
        fit_head(data), data, scoring=on_a_subgroup, solver=solver, n_candidates=10
    )
    assert model.best_score_ == on_a_subgroup(model, data.X_val, data.y_val)
    assert model.best_score_ > model.baseline_score_


def test_log_loss_uses_the_heads_own_probabilities():
    data = make_data("multiclass")
    head = SGDClassifier(loss="log_loss", alpha=1, random_state=0).fit(data.X, data.y)
    model = boost(head, data, scoring="neg_log_loss")
    assert model.best_score_ == get_scorer("neg_log_loss")(
        model, data.X_val, data.y_val
    )


def test_a_scorer_that_gives_nan_keeps_the_head():
    data = make_data("binary")
    with pytest.warns(UserWarning, match="scorer gives NaN"):
        model = boost(fit_head(data), data, scoring=lambda *_: np.nan)
    assert not model.perturbation_.any()
