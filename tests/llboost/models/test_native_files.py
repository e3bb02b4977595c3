"""The boosting libraries' own files, after a patch."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoost, CatBoostClassifier, CatBoostRegressor
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor

from skboost import LLBoostClassifier, LLBoostRegressor, wrap_booster

# Unlike a plain import, this lets its use of Matplotlib warn.
shap = pytest.importorskip("shap")

XGB = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}
LGB = XGB | {"verbose": -1, "min_child_samples": 5, "learning_rate": 0.3}
CAT = {"iterations": 8, "depth": 3, "learning_rate": 0.3, "verbose": 0}
CAT |= {"thread_count": 1, "allow_writing_files": False}
BINS = {"max_iter": 8, "min_samples_leaf": 5, "learning_rate": 0.3}
LIBRARIES = {
    "xgboost": (XGBRegressor, XGBClassifier, XGB | {"enable_categorical": True}),
    "lightgbm": (LGBMRegressor, LGBMClassifier, LGB),
    "catboost": (CatBoostRegressor, CatBoostClassifier, CAT),
    "bins": (HistGradientBoostingRegressor, HistGradientBoostingClassifier, BINS),
}


def unfitted(library, n_classes):
    return LIBRARIES[library][n_classes > 0](**LIBRARIES[library][2])


def rows(seed, n_rows, n_classes=0, shift=0.0):
    """Beyond 1 in the first column, the target follows the third and not the second."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 4))
    X[:, 0] += shift
    y = np.where(X[:, 0] > 1, 1 - X[:, 2], X[:, 1])
    return X, (y * n_classes).astype(int) if n_classes else y + 1


def patch(model, protect, **parameters):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    frozen = model if isinstance(model, FrozenEstimator) else FrozenEstimator(model)
    return kind(
        frozen, protect=protect, **{"max_trees": 5, "random_state": 0} | parameters
    )


def reloaded(model):
    """Return the raw scores of a model's file, as a function of rows."""
    if isinstance(model, LIBRARIES["bins"][:2]):
        loaded = pickle.loads(pickle.dumps(model))
        return getattr(loaded, "decision_function", loaded.predict)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.json")
        if isinstance(model, CatBoost):
            model.save_model(str(path), format="cbm")
            return CatBoost().load_model(str(path)).predict
        if isinstance(model, lgb.LGBMModel):
            model.booster_.save_model(path)
            booster = lgb.Booster(model_file=path)
            return lambda X: booster.predict(X, raw_score=True)
        model.save_model(path)
        fresh = XGBClassifier() if is_classifier(model) else XGBRegressor()
        fresh.load_model(path)
        return lambda X: fresh.predict(X, output_margin=True)


def stopped_early(model, X, y):
    """Fit with rounds beyond the best one, which shuffled targets soon reach."""
    watched = [(X, np.r_[y[:100], y[100:][::-1]])]
    model.set_params(n_estimators=40)
    if isinstance(model, lgb.LGBMModel):
        model.set_params(early_stopping_rounds=3).fit(X, y, eval_set=watched)
        assert model.best_iteration_ < 37
        return model
    model.set_params(early_stopping_rounds=3).fit(X, y, eval_set=watched, verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model


@pytest.mark.filterwarnings("ignore:.*(eval_set|TreeExplainer)")
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_model_that_stopped_early_is_saved_explained_and_trained_on(
    library, n_classes
):
    model = unfitted(library, n_classes)
    old, new = rows(0, 200, n_classes), rows(1, 90, n_classes, 1.1)
    before = pickle.dumps(stopped_early(model, *old))
    patched = patch(model, old[0]).fit(*new)
    native, raw = patched.estimator_, reloaded(patched.estimator_)

    assert type(native) is type(model)
    assert pickle.dumps(model) == before
    assert np.array_equal(raw(old[0]), reloaded(model)(old[0]))
    test = rows(2, 300, n_classes, 1.1)
    assert native.score(*test) > model.score(*test) + 0.05

    explanation = shap.TreeExplainer(native)(new[0])
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, raw(new[0]), atol=1e-4)
    assert native.feature_importances_[2] > model.feature_importances_[2]

    more = clone(model).set_params(n_estimators=2, early_stopping_rounds=None)
    if library == "xgboost":
        start = native.best_iteration + 1
        assert start == model.best_iteration + 1 + patched.n_trees_
        with_all = (m.get_booster().inplace_predict(old[0]) for m in (model, native))
        assert np.array_equal(*with_all)
        more.fit(*new, xgb_model=native.get_booster())
        kept = more.predict(new[0], output_margin=True, iteration_range=(0, start))
    else:
        more.fit(*new, init_model=native.booster_)
        kept = more.predict(new[0], raw_score=True, num_iteration=native.n_iter_)
    np.testing.assert_allclose(kept, raw(new[0]), atol=1e-6)
    if library == "xgboost":  # which would go on stopping at the best round
        more.get_booster().set_attr(best_iteration=None)
    assert not np.allclose(reloaded(more)(new[0]), kept)


def test_the_files_predict_where_skboost_cannot_be_imported(tmp_path):
    old, new, expected = rows(0, 100), rows(1, 60, shift=1.1), []
    for model, name in (XGBRegressor(**XGB), "a.ubj"), (LGBMRegressor(**LGB), "b.txt"):
        native = patch(model.fit(*old), old[0]).fit(*new).estimator_
        getattr(native, "booster_", native).save_model(tmp_path / name)
        expected.append(native.predict(new[0]))
        assert b"skboost" not in pickle.dumps(native)
    np.save(tmp_path / "X.npy", new[0])
    program = (
        "import sys; sys.modules.update(skboost=None, sklearn=None, pandas=None)\n"
        "import lightgbm, numpy, xgboost; X = numpy.load('X.npy')\n"
        "a = xgboost.Booster(model_file='a.ubj').inplace_predict(X)\n"
        "numpy.save('y.npy', [a, lightgbm.Booster(model_file='b.txt').predict(X)])"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize("library", ["catboost", "bins"])
@pytest.mark.parametrize("n_classes", [0, 2])
def test_a_pickle_with_a_pipeline_and_a_threshold_needs_no_skboost(library, n_classes):
    old, (X, y) = rows(0, 120, n_classes), rows(1, 60, n_classes, 1.1)
    model = make_pipeline(StandardScaler(), unfitted(library, n_classes))
    if n_classes:
        model = FixedThresholdClassifier(model, threshold=0.8)
    patched = patch(model.fit(*old), old[0]).fit(X, y, must_fix=np.arange(60) < 9)
    served = pickle.loads(stored := pickle.dumps(patched.estimator_))
    assert b"skboost" not in stored
    assert type(served) is type(model)
    assert np.array_equal(served.predict(old[0]), model.predict(old[0]))
    np.testing.assert_allclose(served.predict(X[:9]), y[:9])


@pytest.mark.parametrize("library", ["catboost", "bins"])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_a_teacher_is_learned_around_the_rules_in_force(library, n_classes):
    old, (X, y) = rows(0, 120, n_classes), rows(1, 600, n_classes, 1.1)
    model = unfitted(library, n_classes).fit(*old)
    teacher = unfitted(library, n_classes).fit(
        *map(np.concatenate, zip(old, (X, y), strict=True))
    )
    first = patch(model, old[0]).fit(X[:6], y[:6], must_fix=True)
    taught = patch(model, old[0], rules=first.rules_, teacher=FrozenEstimator(teacher))
    served = taught.set_params(max_trees=10).fit(X[6:300]).estimator_
    assert type(served) is type(model)
    assert served.score(X[300:], y[300:]) > model.score(X[300:], y[300:]) + 0.3
    assert np.array_equal(served.predict(old[0]), model.predict(old[0]))
    inside = X[first.rules_.covers(X).any(axis=1)]
    np.testing.assert_allclose(
        *(reloaded(m)(inside) for m in (served, first.estimator_))
    )


@pytest.mark.parametrize("library", LIBRARIES)
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**16),
    n_classes=st.sampled_from([0, 2, 3]),
    promise=st.sampled_from(["outputs", "drift", "labels"]),
    form=st.sampled_from(["array", "table", "sparse"]),
)
def test_every_promise_holds_in_the_reloaded_file(
    library, seed, n_classes, promise, form
):
    rng = np.random.default_rng(seed)
    X, y = rows(seed, 190, n_classes, shift=0.7 * (np.arange(190) >= 120))
    X[:, 3] = rng.integers(0, 4, 190)
    X[:, 1] *= 10.0 ** rng.integers(-9, 9)
    X[:, 1:][rng.random((190, 3)) < 0.1] = np.nan if form != "sparse" else 0
    if form == "table":
        X = pd.DataFrame(X, columns=list("abcd"))
        X["d"] = X["d"].map(dict(enumerate("wxyz"))).astype("category")
    X = sparse.csr_matrix(X) if form == "sparse" and library != "bins" else X
    model = unfitted(library, n_classes)
    if library == "catboost" and form == "table":  # it takes no missing category
        X["d"] = X["d"].fillna("w")
        model.set_params(cat_features=["d"])
    model.fit(X[:120], y[:120])
    parameters = {"max_drift": 0.03} if promise == "drift" else {}
    if n_classes:
        parameters |= {
            "margin": 0.3,
            "preserve": "labels" if promise == "labels" else "auto",
        }
    fixed = np.arange(70) < 4
    patched = patch(model, X[:120], **parameters).fit(X[120:], y[120:], must_fix=fixed)

    before, after = (reloaded(each)(X) for each in (model, patched.estimator_))
    drift = np.abs(after - before)[:120].max()
    assert drift == pytest.approx(patched.train_drift_, abs=1e-7)
    if promise != "labels" or not n_classes:
        assert drift <= parameters.get("max_drift", 0)
    if not n_classes:
        np.testing.assert_allclose(after[120:124], y[120:124], rtol=1e-5)
        return

    def leads(scores, labels):
        scores = np.c_[np.zeros(190), scores] if n_classes == 2 else scores
        own = np.arange(n_classes) == labels[:, None]
        return scores[own] - np.where(own, -np.inf, scores).max(axis=1)

    labels = model.predict(X).ravel()
    assert np.array_equal(patched.predict(X[:120]).ravel(), labels[:120])
    kept = leads(after, labels) >= np.minimum(leads(before, labels), 0.3) - 1e-5
    assert kept[:120].all()
    assert leads(after, y)[120:124].min() >= 0.3


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(**XGB, booster="dart", rate_drop=0.3),
        XGBRFRegressor(**XGB),
        XGBRegressor(**XGB, objective="count:poisson"),
        XGBRegressor(**XGB, objective="reg:quantileerror", quantile_alpha=0.3),
        XGBClassifier(**XGB, objective="multi:softmax", num_parallel_tree=2),
        LGBMRegressor(**LGB, boosting_type="dart"),
        LGBMRegressor(**LGB, linear_tree=True),
        LGBMRegressor(**LGB, objective="tweedie"),
        LGBMRegressor(**LGB, reg_sqrt=True),
        LGBMClassifier(**LGB, objective="multiclassova", sigmoid=2),
        GradientBoostingRegressor(n_estimators=8, subsample=0.8, random_state=0),
        GradientBoostingClassifier(n_estimators=8, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.filterwarnings("ignore:.*`booster=dart` is deprecated")  # since 3.4
def test_other_modes_and_objectives_keep_their_class(model):
    n_classes = 3 * is_classifier(model)
    old, (X, y) = rows(0, 120, n_classes), rows(1, 400, n_classes, 1.1)
    model = clone(model).fit(*old)
    patched = patch(model, old[0]).fit(X[:80], y[:80], must_fix=np.arange(80) < 3)
    native = pickle.loads(pickle.dumps(patched.estimator_))
    method = "predict_proba" if n_classes else "predict"
    assert type(native) is type(model)
    assert np.array_equal(*(getattr(each, method)(old[0]) for each in (native, model)))
    np.testing.assert_allclose(native.predict(X[:3]), y[:3], rtol=1e-5)
    assert native.score(X[80:], y[80:]) > model.score(X[80:], y[80:]) + 0.05


def test_scikit_learns_stages_are_explained_and_trained_on():
    old, new = rows(0, 120), rows(1, 80, shift=1.1)
    model = GradientBoostingRegressor(n_estimators=8, warm_start=True).fit(*old)
    native = patch(model, old[0]).fit(*new).estimator_
    expected, explanation = native.predict(new[0]), shap.TreeExplainer(native)(new[0])
    np.testing.assert_allclose(
        explanation.values.sum(1) + explanation.base_values, expected
    )
    assert native.feature_importances_.sum() == pytest.approx(1)
    native.set_params(n_estimators=native.n_estimators + 1).fit(*new)
    np.testing.assert_allclose(list(native.staged_predict(new[0]))[-2], expected)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (LGBMRegressor(**LGB, boosting_type="rf", colsample_bytree=0.5), "'rf'"),
        (XGBRegressor(**XGB, multi_strategy="multi_output_tree"), "multi_output_tree"),
    ],
)
def test_a_mode_that_cannot_be_written_is_refused_by_name(model, name):
    X, y = rows(0, 100)
    y = np.c_[y, -y] if isinstance(model, XGBRegressor) else y
    with pytest.raises(ValueError, match=f"{name}.*kernel"):
        patch(clone(model).fit(X, y), X).fit(X + 1, y)


@pytest.mark.parametrize("model", [XGBRegressor(**XGB), LGBMRegressor(**LGB)])
def test_neighbours_in_float32_are_told_apart_in_either_precision(model):
    X, y = rows(0, 60)
    X = X.astype(np.float32)
    row = X[:1].copy()
    row[0, 2] = np.nextafter(row[0, 2], np.float32(2))
    native = (
        patch(model := clone(model).fit(X, y), X)
        .fit(row, [9], must_fix=True)
        .estimator_
    )
    for each in X, X.astype(float), X.astype(float) * (1 + 1e-9):
        assert np.array_equal(native.predict(each), model.predict(each))
    for each in row, row.astype(float) * (1 - 1e-9):
        assert native.predict(each) == pytest.approx(9)


@pytest.mark.parametrize(
    ("model", "same"),
    [
        (LGBMRegressor(**LGB), (0, np.nan)),  # it has met no gap, and so reads 0
        (LGBMRegressor(**LGB, zero_as_missing=True), (np.nan, 0)),
        (XGBRegressor(**XGB, missing=-999), (-999, np.nan)),
    ],
)
def test_values_that_the_model_takes_for_equal_are_patched_alike(model, same):
    X, y = rows(0, 200)
    X[:, 1] -= 0.5
    model, new = clone(model).fit(X[:120], y[:120]), X[120:].copy()
    new[:, 1] = same[0]
    patched = patch(model, X[:120], max_trees=10).fit(new, y[120:] + 10)
    expected, new[:, 1] = patched.predict(new), same[1]
    assert np.array_equal(patched.predict(new), expected)
    assert expected.mean() > model.predict(new).mean() + 5


@pytest.mark.parametrize("ordered", [False, True])
def test_lightgbm_learns_a_category_that_it_has_no_code_for(ordered):
    rng = np.random.default_rng(0)

    def flats(n_rows, *towns):
        town, size = rng.choice(towns, n_rows), rng.uniform(size=n_rows)
        X = pd.DataFrame({"size": size, "town": pd.Categorical(town, ordered=ordered)})
        return X, size + (town == "m") + 5 * (town == "coast")

    old, new = flats(200, "m", "z", *map(str, range(40))), flats(60, "coast")
    model = LGBMRegressor(**LGB).fit(*old)
    raw = reloaded(patch(model, old[0]).fit(*new).estimator_)
    assert np.array_equal(raw(old[0]), model.predict(old[0]))
    X, y = flats(50, "coast", "z")
    assert np.abs(raw(X) - y).mean() < 0.5
    # An ordered column has no place for another value, which stays a gap.
    typos = flats(10, "caost")[0]
    assert np.array_equal(raw(typos), model.predict(typos)) != ordered


@pytest.mark.parametrize("library", [xgb, lgb])
@pytest.mark.parametrize("classes", [None, ["b", "a"], ["c", "a", "b"]])
def test_a_wrapped_booster_comes_back_as_a_booster(library, classes):
    n_classes = len(classes or ())
    old, (X, y) = rows(0, 120, n_classes), rows(1, 300, n_classes, 1.1)
    if library is xgb:
        names = {0: "reg:squarederror", 2: "binary:logistic", 3: "multi:softmax"}
        options, data = {"nthread": 1}, xgb.DMatrix(*old)
    else:
        names = {0: "l2", 2: "binary", 3: "multiclass"}
        options, data = {"num_threads": 1, "verbose": -1}, lgb.Dataset(*old)
    options |= {"objective": names[n_classes]} | (
        {"num_class": 3} if n_classes > 2 else {}
    )
    booster = library.train(options, data, 5)
    head, y = wrap_booster(booster, classes), np.take(classes, y) if classes else y
    patched = patch(head, old[0], max_trees=10).fit(X[:80], y[:80])

    native = pickle.loads(pickle.dumps(patched)).estimator_.booster_
    assert type(native) is library.Booster
    served = xgb.DMatrix(old[0]) if library is xgb else old[0]
    assert np.array_equal(native.predict(served), booster.predict(served))
    again = wrap_booster(native, classes)
    assert again.score(X[80:], y[80:]) > head.score(X[80:], y[80:]) + 0.05


@pytest.mark.parametrize("gamma", [0.0, "auto"])
def test_a_booster_with_rounds_beyond_its_best_keeps_its_outputs(gamma):
    old = rows(0, 120)
    booster = LGBMRegressor(**LGB).fit(*old).booster_
    booster.best_iteration = 3
    patched = patch(wrap_booster(booster), old[0], gamma=gamma).fit(
        *rows(1, 60, shift=1.1)
    )
    assert np.array_equal(patched.predict(old[0]), booster.predict(old[0]))


def test_a_bare_booster_and_wrong_classes_get_their_remedies():
    X, y = rows(0, 60, 2)
    booster = LGBMClassifier(**LGB).fit(X, y).booster_
    for model in booster, FrozenEstimator(booster):
        with pytest.raises(TypeError, match="wrap_booster"):
            LLBoostClassifier(model, protect=X).fit(X + 1, y)
    assert wrap_booster(booster).classes_.tolist() == [0, 1]
    with pytest.raises(ValueError, match="2 distinct labels"):
        wrap_booster(booster, ["a", "b", "c"])
    with pytest.raises(ValueError, match="Leave classes and threshold out"):
        wrap_booster(LGBMRegressor(**LGB).fit(X, y).booster_, ["a", "b"])
    with pytest.raises(TypeError, match="FrozenEstimator"):
        wrap_booster(LGBMRegressor())
