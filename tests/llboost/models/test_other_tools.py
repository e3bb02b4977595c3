"""Whatever read the original model, or its rows, reads the patched one."""

import io
import re

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from onnxruntime import InferenceSession
from sklearn.frozen import FrozenEstimator

from skboost import LLBoostClassifier, LLBoostRegressor, compare_models, wrap_booster

LGB = {"n_estimators": 8, "verbose": -1, "n_jobs": 1}
XGB = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "enable_categorical": True}
RNG = np.random.default_rng(0)
JOBS = pd.Categorical(RNG.choice(["fixed", "freelance", "other"], 400))
TABLE = pd.DataFrame(
    {
        "job": JOBS,
        "shop": pd.Categorical(RNG.choice([10, 20], 400)),
        "größe": RNG.integers(0, 1000, 400),
    }
)
Y = TABLE["größe"] / 300 + (JOBS == "other") + RNG.normal(size=400)
stores_categories = pytest.mark.skipif(
    xgb.__version__ < "3.1", reason="Before 3.1, XGBoost stores no categories."
)
BOTH = [
    lgb.LGBMRegressor(**LGB),
    pytest.param(xgb.XGBRegressor(**XGB), marks=stores_categories),
]


def patch(model, protect, **parameters):
    frozen = model if isinstance(model, FrozenEstimator) else FrozenEstimator(model)
    return LLBoostRegressor(frozen, protect=protect, max_trees=5, **parameters)


def booster_of(model):
    return model.get_booster() if hasattr(model, "get_booster") else model.booster_


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("model", BOTH)
def test_rows_straight_from_a_csv_file_are_patched_as_categories_are(model, wrapped):
    model, read = (
        model.fit(TABLE, Y),
        pd.read_csv(io.StringIO(TABLE.to_csv(index=False))),
    )
    head = wrap_booster(booster_of(model)) if wrapped else model
    patched = patch(head, read[1:]).fit(read[:1], [50.0], must_fix=True)
    assert_array_equal(patched.predict(read), patched.estimator_.predict(TABLE))
    assert_array_equal(patched.predict(read[1:2]), model.predict(TABLE[1:2]))
    assert patched.predict(TABLE[:1]) == pytest.approx(50)
    assert read["shop"].dtype == int


@pytest.mark.parametrize("model", BOTH)
def test_a_mistyped_category_is_named(model):
    row = TABLE[:1].assign(job=pd.Categorical(["Fixed "]))
    with pytest.raises(ValueError, match=r"'job'.*'Fixed '|'Fixed '.*'job'"):
        patch(model.fit(TABLE, Y), TABLE).fit(row, [9.0], must_fix=True)


def test_lightgbm_is_not_given_columns_in_another_order():
    X = pd.DataFrame(RNG.normal(size=(400, 2)), columns=["a b", "c"])
    model = lgb.LGBMRegressor(**LGB).fit(X, Y)
    assert patch(model, X[1:]).fit(X[:1], [9.0], must_fix=True).status_ == "boosted"
    with pytest.raises(ValueError, match="goes by position"):
        patch(model, X.iloc[1:, ::-1]).fit(X.iloc[:1, ::-1], [9.0], must_fix=True)
    with pytest.raises(ValueError, match="goes by position"):
        wrap_booster(model.booster_).predict(X.iloc[:, ::-1])


@stores_categories
@pytest.mark.parametrize("wrapped", [False, True])
def test_both_readings_of_an_early_stopped_xgboost_keep_their_labels(wrapped):
    y, model = (Y > 2) * 1, xgb.XGBClassifier(**XGB | {"n_estimators": 60})
    model.set_params(early_stopping_rounds=20, max_depth=6)
    model.fit(TABLE[:100], y[:100], eval_set=[(TABLE[100:], y[100:])], verbose=False)
    head = wrap_booster(model.get_booster()) if wrapped else FrozenEstimator(model)
    patched = LLBoostClassifier(head, protect=TABLE[:100], preserve="labels")
    patched.set_params(max_trees=10, random_state=0)
    patched.fit(TABLE[100:], (TABLE["größe"][100:] % 500 > 250) * 1)
    assert patched.status_ == "boosted"
    loaded = xgb.XGBClassifier(enable_categorical=True)
    loaded.load_model(booster_of(patched.estimator_).save_raw())
    # A request brings only its own categories.
    rows = TABLE[:100].assign(job=JOBS[:100].reorder_categories(JOBS.categories[::-1]))
    assert_array_equal(loaded.predict(rows), model.predict(rows))
    assert_array_equal(
        *(m.get_booster().inplace_predict(rows) > 0.5 for m in (loaded, model))
    )


@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_lightgbms_best_iteration_includes_the_patch():
    model = lgb.LGBMRegressor(**LGB | {"n_estimators": 99}, early_stopping_rounds=2)
    model.fit(TABLE[:200], Y[:200], eval_set=[(TABLE[200:], Y[200:])])
    served = patch(model, TABLE[1:]).fit(TABLE[:1], [9.0], must_fix=True).estimator_
    for best in served.best_iteration_, served.booster_.best_iteration:
        assert served.predict(TABLE[:1], num_iteration=best) == pytest.approx(9)


@pytest.mark.parametrize(
    ("model", "convert"),
    [
        (xgb.XGBRegressor(n_estimators=8), convert_xgboost),
        (lgb.LGBMRegressor(**LGB), convert_lightgbm),
    ],
)
def test_onnx_gives_what_the_patched_model_does(model, convert):
    X = pd.DataFrame(RNG.integers(1, 20, (300, 2)), columns=["f0", "f1"])
    new = X[:60].assign(f1=np.nan)
    patched = patch(model.fit(X, X["f0"]), X, random_state=0)
    served = patched.fit(new, new["f0"] + 10, must_fix=np.arange(60) < 1).estimator_
    graph = convert(served, initial_types=[("x", FloatTensorType([None, 2]))])
    rows = pd.concat([X, new])
    found = InferenceSession(graph.SerializeToString()).run(
        None, {"x": np.float32(rows)}
    )
    assert_allclose(found[0].ravel(), served.predict(rows), atol=1e-3)


def test_lightgbms_file_declares_what_it_splits_and_splits_a_column_in_one_way():
    # JPMML refuses a file that does otherwise.
    X = TABLE.assign(flat=0.0, shop=TABLE["shop"].cat.as_ordered())
    model = lgb.LGBMRegressor(**LGB).fit(X, Y)
    row = X[:1].assign(flat=1.0, job=pd.Categorical(["retired"]))
    booster = patch(model, X).fit(row, [9.0], must_fix=True).estimator_.booster_
    infos = re.search("^feature_infos=(.*)", booster.model_to_string(), re.M)[1].split()
    kinds = booster.trees_to_dataframe().groupby("split_feature")["decision_type"]
    assert kinds.nunique().to_dict() == dict.fromkeys(X, 1)
    assert "3" in infos[0].split(":")
    assert infos[3].startswith("[")


def test_a_booster_that_cannot_be_read_is_refused_by_name():
    X = RNG.normal(size=(100, 2))
    booster = xgb.train({"objective": "binary:logistic"}, xgb.DMatrix(X, X > 0), 2)
    with pytest.raises(ValueError, match="2 labels"):
        wrap_booster(booster)
    with pytest.raises(TypeError, match="wrap_booster"):
        compare_models(booster, booster, X)
