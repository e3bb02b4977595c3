"""Every affine head of scikit-learn is boosted, and every other one refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from problems import (
    SOLVERS,
    boost,
    booster_for,
    fit_head,
    make_data,
    outputs,
    weights_of,
)
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import brier_score_loss, get_scorer, log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR
from sklearn.tree import DecisionTreeRegressor

from skboost import LLBoostClassifier, LLBoostRegressor, make_head

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

AFFINE = {
    "regression": [
        lm.LinearRegression(),
        lm.Lasso(0.1),
        lm.BayesianRidge(),
        lm.HuberRegressor(),
        lm.SGDRegressor(random_state=0),
        lm.QuantileRegressor(alpha=0.01),
        lm.TweedieRegressor(power=0),
        LinearSVR(random_state=0),
        SVR(kernel="linear"),
        PLSRegression(),
        KernelRidge(),
        DummyRegressor(),
        RFE(lm.Ridge(), step=10),
        BaggingRegressor(lm.Ridge(), 3, random_state=0),
        TransformedTargetRegressor(lm.Ridge(), transformer=StandardScaler()),
        GridSearchCV(lm.Ridge(), {"alpha": [1, 10]}, cv=2),
        make_pipeline(StandardScaler(), "passthrough", make_pipeline(lm.Ridge())),
    ],
    "multi-output": [
        lm.MultiTaskLasso(0.1),
        PLSRegression(),
        MultiOutputRegressor(lm.Lasso(0.1)),
    ],
    "binary": [
        lm.LogisticRegression(fit_intercept=False),
        lm.RidgeClassifier(),
        lm.SGDClassifier(loss="modified_huber", random_state=0),
        lm.Perceptron(),
        SVC(kernel="linear"),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5),
        MultinomialNB(),
    ],
    "multiclass": [
        lm.RidgeClassifier(),
        lm.SGDClassifier(loss="log_loss", alpha=1, random_state=0),
        LinearSVC(random_state=0),
        LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5),
        MultinomialNB(),
        OneVsRestClassifier(lm.LogisticRegression()),
        GridSearchCV(
            make_pipeline(StandardScaler(), lm.LogisticRegression()),
            {"logisticregression__C": [1, 10]},
            cv=2,
        ),
    ],
}


def data_for(kind, head):
    # An offset exposes heads that centre their features.
    data = make_data(kind, n_train=24, seed=2)
    return data.map_rows(lambda X: X + (5 if isinstance(head, MultinomialNB) else 0.3))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("kind", "head"), [(k, head) for k in AFFINE for head in AFFINE[k]], ids=str
)
def test_affine_heads(kind, head, solver):
    data = data_for(kind, head)
    fitted = clone(head).fit(data.X, data.y)
    before = pickle.dumps(fitted)
    model = boost(fitted, data, solver=solver)

    assert pickle.dumps(fitted) == before
    assert model.best_score_ > model.baseline_score_
    for method in ("predict", "decision_function", "predict_proba"):
        if hasattr(fitted, method):
            expected = getattr(fitted, method)(data.X)
            assert_allclose(getattr(model, method)(data.X), expected, atol=1e-8)
    assert hasattr(model, "predict_proba") == hasattr(fitted, "predict_proba")
    scorer = get_scorer(
        "accuracy" if hasattr(model, "classes_") else "neg_mean_squared_error"
    )
    assert model.best_score_ == pytest.approx(scorer(model, data.X_val, data.y_val))
    assert model.baseline_score_ == pytest.approx(
        scorer(fitted, data.X_val, data.y_val)
    )
    if hasattr(fitted, "coef_"):
        assert model.coef_.shape == fitted.coef_.shape
        affine = data.X_test @ model.coef_.T + model.intercept_
        assert_allclose(affine.squeeze(), outputs(model, data.X_test), atol=1e-8)

    unfitted = booster_for(head, solver=solver)
    unfitted.fit(data.X, data.y, X_val=data.X_val, y_val=data.y_val)
    restored = pickle.loads(pickle.dumps(unfitted))
    assert_allclose(outputs(restored, data.X_test), outputs(model, data.X_test))


def test_one_vs_rest_keeps_its_own_link():
    data = make_data("multiclass")
    model = boost(
        OneVsRestClassifier(lm.LogisticRegression()).fit(data.X, data.y), data
    )
    each = 1 / (1 + np.exp(-model.decision_function(data.X_test)))
    assert_allclose(model.predict_proba(data.X_test), each / each.sum(1, keepdims=True))


def test_a_head_that_bends_at_one_row_is_refused():
    data = make_data("regression")
    y = np.arange(80) == 1
    head = DecisionTreeRegressor().fit(y[:, None] * np.eye(50)[0] * 100, y)
    data.X_val[1, 0] = 100
    with pytest.raises(ValueError, match="needs an affine head"):
        boost(head, data, trees=False)


def test_a_sparsified_head():
    data = make_data("binary")
    expected = boost(fit_head(data), data).coef_
    assert_allclose(boost(fit_head(data).sparsify(), data).coef_, expected)


@pytest.mark.parametrize(
    ("kind", "head", "reason"),
    [
        ("regression", SVR(), "not a linear function"),
        ("regression", KNeighborsRegressor(), "not a linear function"),
        ("regression", DecisionTreeRegressor(), "not a linear function.*kernel="),
        ("binary", GaussianNB(), "not a linear function"),
        ("binary", RandomForestClassifier(3), "no decision_function"),
        ("multiclass", SVC(kernel="linear"), "one against one"),
        (
            "multiclass",
            SVC(kernel="linear", decision_function_shape="ovo"),
            "one against one",
        ),
        ("multiclass", OneVsOneClassifier(LinearSVC()), "not a linear function"),
        ("binary", lm.Ridge(), "needs a classifier"),
    ],
    ids=str,
)
def test_other_heads_are_refused_with_the_reason(kind, head, reason):
    data = make_data(kind).map_targets(lambda y: abs(y) + 1)
    booster = LLBoostRegressor if kind == "regression" else LLBoostClassifier
    with pytest.raises(ValueError, match=reason):
        booster(head, trees=False).fit(
            data.X, data.y, X_val=data.X_val, y_val=data.y_val
        )


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
@pytest.mark.parametrize("head", [lm.LogisticRegression(), MultinomialNB()], ids=str)
def test_text_pipelines(head, container):
    rng = np.random.default_rng(0)
    y = np.array(["spam", "ham"] * 150)
    words = [rng.integers(0, 150, 8) + 60 * (label == "ham") for label in y]
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    pipeline = make_pipeline(TfidfVectorizer(), head)
    model = LLBoostClassifier(
        pipeline, validation_fraction=0.8, gamma=5.0, random_state=0
    )
    model.fit(container(texts), y)

    train = np.array(texts)[~model.validation_mask_]
    plain = clone(pipeline).fit(train, y[~model.validation_mask_])
    assert model.best_score_ > model.baseline_score_
    assert_allclose(model.predict_proba(container(train)), plain.predict_proba(train))


def test_a_pipeline_takes_mixed_columns_with_gaps():
    data = make_data("regression", n_val=100, n_features=60)
    table = pd.DataFrame(data.X_val).add_prefix("x").assign(town=["a", "b"] * 50)
    table.loc[::7, "x0"] = np.nan
    steps = make_column_transformer(
        (OneHotEncoder(), ["town"]), remainder=SimpleImputer()
    )
    pipeline = make_pipeline(steps, lm.Ridge())
    model = LLBoostRegressor(pipeline, validation_fraction=0.7).fit(table, data.y_val)
    train = ~model.validation_mask_
    plain = clone(pipeline).fit(table[train], data.y_val[train])
    assert model.gamma_ > 0
    assert_allclose(model.predict(table[train]), plain.predict(table[train]))


@pytest.mark.parametrize("head", [lm.Ridge(), SVR(kernel="linear")], ids=str)
def test_corrections_can_be_chained(head):
    data = make_data("regression", n_val=15)
    first = boost(
        make_pipeline(StandardScaler(), head).fit(data.X, data.y), data, gamma=9
    )
    seen = np.r_[data.X, data.X_val]
    second = LLBoostRegressor(FrozenEstimator(first), protect=seen)
    second.fit(data.X_test, data.y_test)
    assert second.gamma_ > 0
    assert_allclose(second.predict(seen), first.predict(seen))


def test_the_boosted_head_shares_nothing_with_the_users():
    data = make_data("regression")
    head = make_pipeline(StandardScaler(), lm.Ridge()).fit(data.X, data.y)
    for gamma in (0, 1):
        model = boost(head, data, gamma=gamma)
        assert not np.shares_memory(model.estimator_[0].mean_, head[0].mean_)
        assert not np.shares_memory(model.estimator_[1].coef_, head[1].coef_)


@pytest.mark.parametrize("kind", ["regression", "multi-output", "binary", "multiclass"])
def test_make_head_equals_the_head_that_its_weights_came_from(kind):
    data = make_data(kind)
    head = fit_head(data)
    raw = make_head(head.coef_, head.intercept_, getattr(head, "classes_", None))
    assert isinstance(raw, FrozenEstimator)
    model = booster_for(raw, protect=data.X).fit(data.X_val, data.y_val)
    expected = boost(head, data)
    assert model.coef_.shape == head.coef_.shape
    assert_allclose(weights_of(model), weights_of(expected))
    if hasattr(head, "classes_"):
        assert_allclose(
            model.predict_proba(data.X_test), expected.predict_proba(data.X_test)
        )


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("scoring", ["roc_auc", "neg_brier_score", "neg_log_loss"])
def test_make_head_keeps_the_order_of_a_torch_layer(n_outputs, scoring):
    data = make_data("binary")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.Linear(50, n_outputs)
    head = make_head(layer.weight, layer.bias, classes=[1, 0])
    model = LLBoostClassifier(head, protect=data.X, scoring=scoring)
    model.fit(data.X_val, data.y_val)
    assert_array_equal(model.classes_, [1, 0])
    assert model.coef_.shape == (n_outputs, 50)
    assert model.coef_.dtype == np.float32
    metric = {
        "roc_auc": roc_auc_score,
        "neg_brier_score": brier_score_loss,
        "neg_log_loss": log_loss,
    }[scoring]
    of_class_one = model.predict_proba(data.X_val)[:, 0]
    assert abs(model.best_score_) == pytest.approx(metric(data.y_val, of_class_one))
    assert model.best_score_ > model.baseline_score_
    expected = layer(torch.tensor(data.X).float()).detach()
    assert_allclose(data.X @ model.coef_.T + model.intercept_, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((5, 3)), np.ones(3)), "transposed"),
        ((np.ones((3, 5)), None, ["a", "b"]), "must list 3 distinct"),
        ((np.ones(5), None, ["a", "a"]), "must list 2 distinct"),
        (([1, np.nan],), "coef contains NaN"),
    ],
)
def test_make_head_rejects_weights_that_do_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_head(*arguments)
