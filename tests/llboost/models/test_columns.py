"""Rows that a model cannot tell apart are the same rows to its correction."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from skrub import TableVectorizer
from xgboost import XGBRegressor
from xgboost import __version__ as xgboost_version

from skboost import LLBoostRegressor
from skboost._llboost.models import libraries
from skboost._llboost.models.columns import ColumnReader

RNG = np.random.default_rng(0)
NEW = np.arange(120) >= 80
SIZE = RNG.uniform(size=120) + NEW
SHOP, TOWN = RNG.choice([10, 20, 30], 120), RNG.choice(["Köln", "Oslo", "Rome"], 120)
TABLE = pd.DataFrame(
    {
        "shop": pd.Categorical(SHOP),
        "size": SIZE,
        "town": pd.Categorical(TOWN, ["Rome", "Oslo", "Köln"]),
    }
)
Y = SIZE + SHOP / 10 + (TOWN == "Oslo") + 3 * NEW * (SHOP == 20)


def xgboost(**settings):
    return XGBRegressor(n_estimators=5, n_jobs=1, enable_categorical=True, **settings)


def lightgbm(**settings):
    small = {"n_estimators": 5, "min_child_samples": 3, "min_data_per_group": 3}
    return LGBMRegressor(n_jobs=1, verbose=-1, **small, **settings)


def catboost(**settings):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return CatBoostRegressor(iterations=5, depth=3, **quiet, **settings)


def binned(**settings):
    return ensemble.HistGradientBoostingRegressor(max_iter=5, **settings)


def patch(model, X, y=Y):
    """Fit the model on the old rows, and return it with its reloaded patch."""
    model.fit(X[~NEW], y[~NEW])
    patched = LLBoostRegressor(
        FrozenEstimator(model), protect=X[~NEW], kernel="laplacian", length_scale=2.0
    )
    assert patched.set_params(gamma=10).fit(X[NEW], y[NEW]).status_ == "boosted"
    return model, pickle.loads(pickle.dumps(patched.estimator_))


def as_codes(table):
    return table.apply(lambda c: c.cat.codes if c.dtype == "category" else c).to_numpy()


FORMS = {
    "floats": lambda t: t.assign(shop=pd.Categorical(SHOP.astype(float))),
    "integers": lambda t: t.assign(shop=SHOP),
    "objects": lambda t: t.astype(object),
    "text": lambda t: t.assign(shop=SHOP.astype(str), town=TOWN),
    "other order": lambda t: t.assign(shop=pd.Categorical(SHOP, [30, 10, 20])),
    "other columns first": lambda t: t.astype(object)[["town", "shop", "size"]],
    "nullable": lambda t: t.astype({"size": "Float64"}),
    "float32": lambda t: t.astype({"size": "float32"}),
    "codes": as_codes,
    "lists": lambda t: t.to_numpy().tolist(),
    "polars": lambda t: pl.DataFrame({"shop": SHOP, "size": SIZE, "town": TOWN}),
}

# Before 3.1, XGBoost itself reads the codes and not the categories.
RECODES = tuple(map(int, xgboost_version.split(".")[:2])) >= (3, 1)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("model", "forms"),
    [
        (xgboost(), "other order, " * RECODES + "nullable, float32, codes"),
        (lightgbm(), "floats, other order, nullable, codes"),
        (
            catboost(cat_features=["shop", "town"]),
            "integers, objects, text, float32, lists",
        ),
        (binned(), "floats, integers, objects, other columns first, polars"),
    ],
    ids=["xgboost", "lightgbm", "catboost", "binned"],
)
def test_a_tables_types_do_not_matter(model, forms):
    model, patched = patch(model, TABLE)
    for form in forms.split(", "):
        served = FORMS[form](TABLE)
        assert_array_equal(model.predict(served), model.predict(TABLE), form)
        assert_array_equal(patched.predict(served), patched.predict(TABLE), form)
    one = TABLE[100:101]
    if RECODES or not isinstance(model, XGBRegressor):
        one = one.assign(shop=pd.Categorical(SHOP[100:101]))
    assert patched.predict(one) == pytest.approx(patched.predict(TABLE)[100])


def test_a_models_own_categories_come_first():
    model = lightgbm().fit(TABLE[TOWN != "Oslo"], Y[TOWN != "Oslo"])
    other = TABLE[:2].assign(town=pd.Categorical(["Bern", None]))
    columns = ColumnReader.fit(libraries.read_objective(model.booster_).layout, other)
    assert columns.categories == {0: (10, 20, 30), 2: ("Rome", "Oslo", "Köln", "Bern")}
    assert columns.n_own == {0: 3, 2: 3}
    served = TABLE[:4].assign(town=pd.Categorical(["Köln", "Bern", "Lyon", None]))
    assert_array_equal(columns(served, [2]).ravel(), [2, 3, np.nan, np.nan])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("model", "hold"),
    [
        (xgboost(missing=-999), lambda X: np.nan_to_num(X, nan=-999)),
        (xgboost(), lambda X: sparse.csr_matrix(np.nan_to_num(X))),
        (lightgbm(zero_as_missing=True), np.nan_to_num),
        (lightgbm(use_missing=False), np.nan_to_num),
    ],
    ids=["missing", "sparse", "zero_as_missing", "use_missing"],
)
def test_gaps_are_the_models_own(model, hold):
    X = np.c_[np.where(np.arange(120) % 5, SHOP, np.nan), SIZE]
    model, patched = patch(model, hold(X))
    assert_array_equal(model.predict(X), model.predict(hold(X)))
    assert_array_equal(patched.predict(X), patched.predict(hold(X)))


@pytest.mark.parametrize(
    "model",
    [
        xgboost(monotone_constraints={"shop": 1}),
        lightgbm(mc=[0, 1]),
        catboost(monotone_constraints={"shop": 1}),
        binned(monotonic_cst={"shop": 1}),
        ensemble.RandomForestRegressor(3, monotonic_cst=[0, 1]),
        ensemble.VotingRegressor([("a", binned(monotonic_cst=[0, 1]))]),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_monotone_model_stays_so(model):
    _, patched = patch(model, pd.DataFrame({"size": SIZE, "shop": 1.0 * SHOP}))
    line = pd.DataFrame({"size": 1.5, "shop": np.linspace(0, 40, 50)})
    assert np.diff(patched.predict(line)).min() > -1e-12


def test_what_xgboosts_file_loses_can_be_set_again(tmp_path):
    xgboost().fit(np.c_[SIZE, SHOP], Y).save_model(tmp_path / "model.json")
    (model := xgboost()).load_model(tmp_path / "model.json")
    model.set_params(missing=-999, monotone_constraints=(0, 1))
    layout = libraries.read_objective(model).layout
    assert (layout.missing, layout.monotone) == (-999, (1,))


def test_positive_weights_are_not_lost_in_silence():
    with pytest.raises(ValueError, match=r"positive=True.*make_head"):
        patch(Ridge(positive=True), np.c_[SIZE, SHOP])


def test_a_model_that_is_monotone_throughout_is_refused():
    with pytest.raises(ValueError, match="monotone in every column"):
        patch(binned(monotonic_cst=[1, 1]), np.c_[SIZE, SHOP])


ONE_HOT = OneHotEncoder(handle_unknown="ignore")
ORDINAL = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
FILLED = make_pipeline(SimpleImputer(strategy="most_frequent"), ONE_HOT)


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize(
    "encoder",
    [
        make_column_transformer((ONE_HOT, ["town"]), remainder="passthrough"),
        make_column_transformer((FILLED, [2]), remainder="passthrough"),
        make_column_transformer((ORDINAL, slice("town", None)), ("passthrough", [1])),
        make_union(make_column_transformer(("drop", [0, 1]), remainder=ONE_HOT)),
        TableVectorizer(),
    ],
    ids=["names", "imputed", "slice", "union", "skrub"],
)
def test_a_category_that_the_encoder_lacks_is_named(encoder):
    X = TABLE.assign(shop=SHOP, town=TOWN)
    model = make_pipeline(encoder, Ridge()).fit(X[~NEW], Y[~NEW])
    patched = LLBoostRegressor(FrozenEstimator(model), protect=X[~NEW], gamma=0)
    patched.fit(X[NEW], Y[NEW])
    with pytest.warns(UserWarning, match=r"'Bern' in column 'town'.*typos"):
        patched.fit(X[NEW].assign(town="Bern"), Y[NEW])
