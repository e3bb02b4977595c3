"""The default net takes tables as they come."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from nets import LABELS, QUICK, VALUES, X, regressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_squared_error
from skorch.dataset import ValidSplit

from skboost import StarEnsembleClassifier, StarEnsembleRegressor

_rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": np.where(_rng.random(400) < 0.2, np.nan, _rng.lognormal(9, 2, 400)),
        "town": _rng.choice(np.array(["Ayr", "Ely", "Rye", None]), 400),
        "code": pd.Categorical(_rng.integers(0, 6, 400)),
        "rooms": pd.array(_rng.choice(np.array([1, 2, 3, None]), 400), dtype="Int64"),
        "new": _rng.random(400) < 0.5,
        "empty": np.nan,
        "same": 7,
    }
)
PRICE = (
    np.log(TABLE["size"]).fillna(5) / 2
    + TABLE["town"].map({"Ayr": 0, "Ely": 2, "Rye": 1}).fillna(-1)
    + TABLE["code"].astype(int) % 2
    + TABLE["rooms"].fillna(0).astype(int) / 2
    + TABLE["new"]
)


def quick(**parameters):
    return StarEnsembleRegressor(
        **QUICK | {"epochs_per_member": 1, "cv": 2} | parameters
    )


def test_skew_missing_values_strings_and_categories():
    table = TABLE.copy()
    model = StarEnsembleRegressor(random_state=0).fit(table[:300], PRICE[:300])
    assert model.score(table[300:], PRICE[300:]) > 0.97
    pd.testing.assert_frame_equal(table, TABLE)
    loaded = pickle.loads(pickle.dumps(model))
    each = [member.predict(table) for member in loaded.estimators_]
    assert_allclose(model.weights_ @ each, model.predict(table))

    odd = TABLE[:3].assign(town="York", code=99, new=pd.NA, size=[1e300, -1e9, 0])
    assert np.abs(model.predict(odd) - PRICE.mean()).max() < 6 * PRICE.std()


def test_containers_give_the_same_model():
    table = TABLE.assign(code=TABLE["code"].astype(str))
    expected = quick().fit(table, PRICE).predict(table)
    for rows in (
        TABLE,
        table.astype({"town": "category"}),
        table.convert_dtypes(),
        table.to_numpy(),
        table.to_numpy().tolist(),
    ):
        assert_array_equal(quick().fit(rows, PRICE).predict(rows), expected)
    with config_context(transform_output="pandas"):
        assert_array_equal(quick().fit(table, PRICE).predict(table), expected)


@pytest.mark.parametrize("rows", [np.float32(X), X.reshape(-1, 2, 2)])
def test_float32_and_images(rows):
    expected = quick().fit(X, VALUES).predict(X)
    assert_allclose(quick().fit(rows, VALUES).predict(rows), expected, atol=1e-3)


@pytest.mark.parametrize("cv", ["auto", None])
@pytest.mark.parametrize("kind", [StarEnsembleRegressor, StarEnsembleClassifier])
def test_a_weight_is_a_repeated_row_in_any_order(kind, cv):
    rng = np.random.default_rng(0)
    y = PRICE if kind is StarEnsembleRegressor else PRICE.median() < PRICE
    times = rng.integers(0, 4, len(y)) * (TABLE["town"] != "Ayr")
    rows = rng.permutation(np.repeat(np.arange(len(y)), times))
    settings = QUICK | {"cv": cv, "epochs_per_member": 2}
    weighted = kind(**settings).fit(TABLE, y, sample_weight=times)
    repeated = kind(**settings).fit(TABLE.iloc[rows], y.iloc[rows])
    method = "predict" if kind is StarEnsembleRegressor else "predict_proba"
    assert_allclose(*(getattr(m, method)(TABLE) for m in (weighted, repeated)))
    if cv:
        assert_allclose(weighted.oof_prediction_[rows], repeated.oof_prediction_)
        assert weighted.oof_score_ == pytest.approx(repeated.oof_score_)


def test_few_distinct_rows_with_both_labels():
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 3, (3000, 3))
    chance = 0.2 + 0.1 * cells.sum(axis=1)
    model = StarEnsembleClassifier(random_state=0).fit(cells, rng.random(3000) < chance)
    assert np.abs(model.predict_proba(cells)[:, 1] - chance).mean() < 0.05
    assert model.oof_score_ > 0.55


@pytest.mark.parametrize("rival", [HistGradientBoostingRegressor(), RidgeCV()])
def test_it_keeps_up_with_trees_and_with_ridge_on_their_ground(rival):
    rows, y = make_friedman1(2400, noise=1, random_state=0)
    if isinstance(rival, RidgeCV):
        y = rows @ np.arange(10) + np.random.default_rng(0).normal(size=len(y))
    ours, theirs = (
        mean_squared_error(y[400:], model.fit(rows[:400], y[:400]).predict(rows[400:]))
        for model in (StarEnsembleRegressor(random_state=0), rival)
    )
    assert ours < 1.03 * theirs


def test_what_a_table_may_not_hold_is_named():
    with pytest.raises(TypeError, match=r"Column 7 .*Timestamp"):
        quick().fit(TABLE.assign(day=pd.Timestamp("2020")), PRICE)
    with pytest.raises(TypeError, match=r"Column 3 .*'n/a'.*2\.5"):
        quick().fit(TABLE.assign(rooms=[None, 2.5, "n/a", 1] * 100), PRICE)
    with pytest.raises(ValueError, match=r"Column 0 .*'big'"):
        quick().fit(TABLE, PRICE).predict(TABLE.assign(size="big"))
    with pytest.raises(ValueError, match="infinity"):
        quick().fit(TABLE.assign(size=np.inf), PRICE)
    with pytest.raises(TypeError, match="toarray"):
        quick().fit(sparse.csr_array(X), VALUES)
    with pytest.raises(ValueError, match="only your own net"):
        quick().fit({"X": X}, VALUES)
    with pytest.raises(ValueError, match="Encode its categories"):
        regressor().fit(TABLE, PRICE)


def test_the_device_of_a_with_block_is_found(monkeypatch):
    def stop(job, *rest):
        raise InterruptedError(job.device.type)

    monkeypatch.setattr("skboost._star.default_training.DefaultNetTrainer", stop)
    # As before torch 2.8.
    monkeypatch.setattr(torch, "get_default_device", lambda: torch.device("cpu"))
    with torch.device("meta"), pytest.raises(InterruptedError, match="meta"):
        quick().fit(X, VALUES)


def test_warnings_point_at_the_callers_line():
    with pytest.warns(UserWarning, match=r"groups|train_split") as caught:
        regressor().set_params(estimator__train_split=ValidSplit(5)).fit(
            X, VALUES, groups=LABELS
        )
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
def test_the_folds_train_on_torchs_default_device():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    with torch.device("cuda"):
        model, again = (StarEnsembleClassifier(**QUICK).fit(X, LABELS) for _ in "ab")
    expected = StarEnsembleClassifier(**QUICK).fit(X, LABELS)
    assert torch.cuda.max_memory_allocated() > before
    assert_array_equal(model.predict_proba(X), again.predict_proba(X))
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-2)
