"""What is special to a patched CatBoost model: its forms of trees, hashes and Pools."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor, Pool
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime import InferenceSession
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator

from skboost import (
    Condition,
    LLBoostClassifier,
    LLBoostRegressor,
    Rule,
    Rules,
    add_rules,
)

shap = pytest.importorskip("shap")

CAT = {"iterations": 12, "depth": 3, "learning_rate": 0.3, "verbose": 0}
CAT |= {"thread_count": 1, "allow_writing_files": False}
TOWNS, COAST = ["a", "b", "c", "é"], ["x", "y", "z"]


def flats(n_rows, towns, n_classes=0):
    """On the coast, the target follows the age and not the area."""
    rng = np.random.default_rng(n_rows)
    X = pd.DataFrame(
        {
            "area": rng.uniform(size=n_rows),
            "town": rng.choice(towns, n_rows),
            "age": rng.uniform(size=n_rows),
            "floor": rng.integers(3, size=n_rows),
        }
    )
    y = np.where(X["town"].isin(COAST), X["age"], X["area"] * (X["town"] != "a"))
    X["area"] = X["area"].mask(rng.random(n_rows) < 0.1)
    return X, np.take(list("pqr"), (y * n_classes).astype(int)) if n_classes else y


def catboost(n_classes=0, **parameters):
    kind = CatBoostClassifier if n_classes else CatBoostRegressor
    return kind(**{"cat_features": ["town", "floor"]} | CAT | parameters)


def patch(model, protect, **parameters):
    kind = LLBoostClassifier if is_classifier(model) else LLBoostRegressor
    parameters = {"max_trees": 8, "random_state": 0} | parameters
    return kind(FrozenEstimator(model), protect=protect, **parameters)


def raw(model, X):
    return model.predict(X, prediction_type="RawFormulaVal")


def stored(model, folder, **options):
    model.save_model(str(folder / "model.json"), format="json", **options)
    return json.loads((folder / "model.json").read_bytes())


def assert_shap_values_add_up(served, model, X):
    """Allow for the original's error, which some trees that are not symmetric have."""
    pool = Pool(X, cat_features=model.get_cat_feature_indices())
    errors = [
        each.get_feature_importance(pool, "ShapValues", thread_count=1).sum(axis=-1)
        - raw(each, X)
        for each in (served, model)
    ]
    is_symmetric = model.get_all_params()["grow_policy"] == "SymmetricTree"
    assert_allclose(errors[0], 0 if is_symmetric else errors[1], atol=1e-6)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    "mode",
    [{}, {"grow_policy": "Depthwise"}, {"nan_mode": "Max", "one_hot_max_size": 9}],
    ids=str,
)
def test_a_patch_of_a_patch_is_saved_and_explained(mode, n_classes, tmp_path):
    old, model = flats(200, TOWNS, n_classes), catboost(n_classes, **mode)
    before = pickle.dumps(model.fit(*old))
    served, protect = model, old[0]
    for towns in COAST[:2], COAST[1:]:
        X, y = flats(100 + len(protect) // 10, towns, n_classes)
        patched = patch(served, protect).fit(X, y, must_fix=np.arange(len(y)) < 3)
        assert_array_equal(raw(patched.estimator_, protect), raw(served, protect))
        served, protect = patched.estimator_, pd.concat([protect, X[:3]])
    assert pickle.dumps(model) == before
    assert type(served) is type(model)
    assert served.get_params() == model.get_params()
    assert served.get_all_params() == model.get_all_params()
    assert ("trees" in stored(served, tmp_path)) == ("grow_policy" in mode)
    test = flats(500, COAST, n_classes)
    assert served.score(*test) > model.score(*test) + 0.2
    assert served.feature_importances_[2] > model.feature_importances_[2]

    served.save_model(path := str(tmp_path / "model.cbm"))
    loaded, rows = type(model)().load_model(path), pd.concat([protect, test[0]])
    pool = Pool(rows, cat_features=["town", "floor"])
    assert_array_equal(loaded.predict(pool), served.predict(rows))
    assert_shap_values_add_up(loaded, model, rows[::20])
    if not mode:
        explanation = shap.TreeExplainer(loaded)(X[:9])
        total = explanation.values.sum(axis=1) + explanation.base_values
        assert_allclose(total, raw(served, X[:9]), atol=1e-6)


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_rules_cover_their_rows_wherever_missing_values_go(policy, nan_mode):
    model = catboost(grow_policy=policy, nan_mode=nan_mode).fit(*flats(200, TOWNS))
    conditions = [
        *(
            Condition(c, o, 0.3, m)
            for c in ("area", "age")
            for o in "<>"
            for m in (False, True)
        ),
        *(Condition(c, o, None) for c in ("area", "age") for o in ("is", "is not")),
        Condition("town", "not in", ["a", "x", "é"]),
        Condition("town", "in", [f"t{k}" for k in range(300)] + ["y"]),
        Condition("floor", "in", [0, 2]),
    ]
    pairs = zip(conditions, conditions[5:] + conditions[:5], strict=True)
    rules = [*([each] for each in conditions), *map(list, pairs)]
    rules = [each for each in rules if len({c.column for c in each}) == len(each)]
    X = flats(900, TOWNS + COAST)[0].assign(
        age=lambda X: X["age"].mask(X.index % 9 == 0)
    )
    rules = Rules(Rule(each, 1 + k / 7) for k, each in enumerate(rules))
    served = add_rules(model, rules)
    changes = rules.covers(X) @ [rule.change for rule in rules]
    assert_allclose(served.predict(X) - model.predict(X), changes)
    assert_shap_values_add_up(served, model, X[:200])
    model.set_scale_and_bias(0.7, 3.0)
    assert_allclose(add_rules(model, [Rule([], 2.0)]).predict(X), model.predict(X) + 2)
    others = X[~rules.covers(X)[:, 0]]
    assert_array_equal(
        add_rules(model, rules[:1]).predict(others), model.predict(others)
    )


@pytest.mark.parametrize("values", [[True, False], [b"it's", "é".encode()], [7, 2**40]])
def test_categories_that_are_no_text_are_found(values):
    X, y = flats(100, TOWNS)
    X["floor"] = values * 50
    model = catboost().fit(X, y)
    for value in values:
        served = add_rules(model, [Rule([Condition("floor", "==", value)], 2.0)])
        assert_allclose(served.predict(X) - model.predict(X), 2 * (X["floor"] == value))


@pytest.mark.parametrize("policy", ["SymmetricTree", "Depthwise"])
def test_rules_that_change_no_row_leave_the_outputs(policy):
    X, y = flats(100, TOWNS, 3)
    model = catboost(3, grow_policy=policy).fit(X, y)
    for operator, change in ("is", 2.0), ("is not", 0.0):
        served = add_rules(
            model, [Rule([Condition("town", operator, None)], {"q": change})]
        )
        assert_array_equal(raw(served, X), raw(model, X))


def test_a_rule_of_too_many_cuts_for_a_symmetric_tree_changes_the_form(tmp_path):
    rng, (X, y) = np.random.default_rng(0), flats(300, TOWNS, 3)
    X = X.assign(**{f"n{k}": rng.uniform(size=300) for k in range(9)})
    model = catboost(3).fit(X, y)
    windows = [(f"n{k}", *end) for k in range(9) for end in ((">", 0.1), ("<", 0.9))]
    rules = Rules([Rule([Condition(*each) for each in windows], {"q": 2.0})])
    served, inside = add_rules(model, rules), rules.covers(X)[:, 0]
    assert "trees" in stored(served, tmp_path)
    assert_array_equal(raw(served, X[~inside]), raw(model, X[~inside]))
    assert_allclose(raw(served, X) - raw(model, X), np.outer(inside, [0, 2, 0]))
    assert_array_equal(served.classes_, model.classes_)
    assert_shap_values_add_up(served, model, X[:50])


def test_fixes_of_a_wide_table_stay_small_and_convert_to_onnx(tmp_path):
    X = np.random.default_rng(0).normal(size=(1020, 30)).astype(np.float32)
    model = CatBoostRegressor(**CAT).fit(X[20:], X[20:, :3] @ [3, 2, 1])
    served = patch(model, X[20:]).fit(X[:20], [50] * 20, must_fix=True).estimator_
    assert len(pickle.dumps(served)) < len(pickle.dumps(model)) + 2e6
    assert_allclose(served.feature_importances_, model.feature_importances_, atol=0.01)
    served.save_model(path := str(tmp_path / "model.onnx"), format="onnx")
    (found,) = InferenceSession(path).run(None, {"features": X})
    assert_allclose(found.ravel(), served.predict(X), atol=1e-4)


def test_the_best_iteration_and_the_threshold_come_along():
    X, y = flats(300, TOWNS, 2)
    model = catboost(2, iterations=200, early_stopping_rounds=2)
    model.fit(X[:100], y[:100], eval_set=(X[100:], np.r_[y[100:250], y[:50]]))
    assert model.tree_count_ < 200
    model.set_probability_threshold(0.9)
    served = patch(model, X[1:]).fit(X[:1], ["q"], must_fix=True).estimator_
    assert model.predict(X[:1]) == "p"
    assert served.get_probability_threshold() == 0.9
    assert served.predict(X[:1], ntree_end=served.best_iteration_ + 1) == "q"
    more = catboost(2).fit(X, y, init_model=served)
    kept = more.predict(X, "RawFormulaVal", ntree_end=served.tree_count_)
    assert_allclose(kept, raw(served, X))


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_a_row_with_a_value_that_is_not_finite_is_fixed(value, nan_mode):
    X, y = flats(100, TOWNS)
    model = CatBoostRegressor(nan_mode=nan_mode, **CAT).fit(X[["area"]], y)
    rows, protect = pd.DataFrame({"area": [value]}), X[["area"]].dropna()
    served = patch(model, protect).fit(rows, [7.0], must_fix=True).estimator_
    assert served.predict(rows) == pytest.approx(7)


def test_the_file_holds_the_hashes_only_of_categories_that_are_cut(tmp_path):
    model = catboost().fit(*flats(200, TOWNS))
    protect = flats(100, [f"secret{k}" for k in range(50)])[0]
    X, y = flats(90, COAST)
    X.loc[80:, "town"] = [f"secret{k}" for k in range(50, 60)]
    served = patch(model, protect).fit(X, y + 5 * X["town"].isin(COAST)).estimator_
    found = stored(served, tmp_path, pool=pd.concat([protect, X]))
    info = found["features_info"]
    names = {each["hash"]: each["value"] for each in info["cat_features_hash"]}
    singled = {
        names[v % 2**32] for v in info["categorical_features"][0].get("values", [])
    }
    (table,) = (t for name, t in found["ctr_data"].items() if "Buckets" in name)
    keys = {key for key in table["hash_map"] if isinstance(key, str)} - {str(2**64 - 1)}
    assert singled <= set(COAST)
    assert len(keys) == len(COAST)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_model_of_text_takes_every_input_with_the_trees_beside_it(n_classes):
    def with_notes(X, y):
        return X.assign(note=[f"word{k % 7} other{k % 5}" for k in range(len(X))]), y

    old, (X, y) = (with_notes(*flats(150, t, n_classes)) for t in (TOWNS, COAST))
    model = catboost(n_classes, text_features=["note"]).fit(*old)
    once = patch(model, old[0]).fit(X[9:], y[9:]).estimator_
    served = patch(once, old[0]).fit(X[:9], y[:9], must_fix=True).estimator_
    served = pickle.loads(pickle.dumps(served))
    assert served.uncorrected.get_params() == model.get_params()
    assert served.score(X, y) > model.score(X, y) + 0.2
    shifted = add_rules(model, [Rule([], {"q": 2.0} if n_classes else 2.0)])
    assert (shifted.scores(X) - raw(model, X).reshape(150, -1)).sum() == pytest.approx(
        300
    )
    pool = Pool(X, cat_features=["town", "floor"], text_features=["note"])
    for method in ["predict", "predict_proba"][: 1 + bool(n_classes)]:
        call, own = getattr(served, method), getattr(model, method)
        assert_array_equal(call(old[0]).ravel(), own(old[0]).ravel())
        for rows in pool, X.to_numpy(), X.to_numpy().tolist():
            assert_array_equal(call(rows), call(X))
        for row in X.iloc[0], X.iloc[0].tolist():
            assert_array_equal(call(row), call(X)[0])
