"""Rules as data: their JSON, adding them to a model, and keeping them in force."""

import datetime
import json
import pickle
from decimal import Decimal

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import shap
import xgboost as xgb
from catboost import CatBoostRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from skboost import (
    Condition,
    LLBoostClassifier,
    LLBoostRegressor,
    Rule,
    Rules,
    add_rules,
    compare_models,
    wrap_booster,
)
from skboost.exceptions import ConflictError

LGB = {"n_estimators": 10, "verbose": -1, "n_jobs": 1}
XGB = {"n_estimators": 10, "n_jobs": 1, "enable_categorical": True}
CAT = {"iterations": 10, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
TOWNS, NUMBERS = list("abcde"), ["age", "net income", "debt"]
STORES_CATEGORIES = int(xgb.__version__.split(".")[0]) >= 3


def loans(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "net income": rng.lognormal(10, 0.5, n_rows),
            "town": pd.Categorical(rng.choice(TOWNS, n_rows), TOWNS),
            "debt": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
        },
        index=[f"T-{seed}-{i}" for i in range(n_rows)],
    )
    risk = X["debt"].fillna(1) - X["age"] / 30 + (X["town"] == "b") + 1
    return X, (risk + rng.normal(size=n_rows)).to_numpy()


(OLD, Y_OLD), (NEW, Y_NEW), (UNSEEN, Y_UNSEEN) = (
    loans(400, 0),
    loans(200, 1),
    loans(3000, 2),
)


def behind(encoder, last, *numeric):
    numbers = make_pipeline(*numeric) if numeric else "passthrough"
    parts = make_column_transformer((numbers, NUMBERS), (encoder, ["town"]))
    return make_pipeline(parts, last)


def one_hot():
    return OneHotEncoder(handle_unknown="ignore")


REGRESSORS = {
    "LightGBM": lgb.LGBMRegressor(**LGB),
    "CatBoost": CatBoostRegressor(cat_features=["town"], **CAT),
    "bins": ensemble.HistGradientBoostingRegressor(max_iter=10),
    "one-hot": behind(one_hot(), xgb.XGBRegressor(**XGB), StandardScaler()),
    "ordinal": behind(OrdinalEncoder(), ensemble.RandomForestRegressor(5)),
    "stages": make_pipeline(
        make_column_transformer(
            (SimpleImputer(add_indicator=True), ["debt"]),
            (one_hot(), ["town"]),
            remainder="passthrough",
        ),
        ensemble.GradientBoostingRegressor(n_estimators=10),
    ),
    "votes": ensemble.VotingRegressor(
        [("bins", ensemble.HistGradientBoostingRegressor(max_iter=10))]
    ),
} | ({"XGBoost": xgb.XGBRegressor(**XGB)} if STORES_CATEGORIES else {})


@pytest.fixture(params=REGRESSORS, scope="module")
def regressor(request):
    model = REGRESSORS[request.param]
    return (model.copy() if hasattr(model, "copy") else clone(model)).fit(OLD, Y_OLD)


def random_condition(rng):
    column, missing = rng.choice([*NUMBERS, "town"]), bool(rng.integers(2))
    if column == "town":
        listed = rng.choice(TOWNS, rng.integers(1, 4), replace=False)
        return Condition(column, rng.choice(["in", "not in"]), listed)
    if column == "debt" and rng.random() < 0.3:
        return Condition(column, rng.choice(["is", "is not"]), None)
    if column == "age" and rng.random() < 0.3:
        return Condition(column, rng.choice(["in", "not in"]), rng.integers(18, 70, 3))
    value = round(OLD[column].dropna().iloc[rng.integers(300)], 2)
    return Condition(column, rng.choice(["<", "<=", ">", ">="]), value, missing)


def test_written_rules_change_just_the_rows_that_they_cover(regressor):
    rng, rules = np.random.default_rng(0), Rules()
    while len(rules) < 25:
        conditions = [random_condition(rng) for _ in range(rng.integers(4))]
        if Rules([rule := Rule(conditions, rng.normal())]).covers(UNSEEN).any():
            rules.append(rule)
    before = regressor.predict(UNSEEN)
    moved = add_rules(regressor, rules).predict(UNSEEN) - before
    assert_allclose(moved, rules.covers(UNSEEN) @ [r.change for r in rules], atol=1e-5)
    assert_array_equal(regressor.predict(UNSEEN), before)


def near(rows, n_each=100):
    """Return rows that are jittered copies of these."""
    rng, rows = np.random.default_rng(0), rows.iloc[np.tile(range(len(rows)), n_each)]
    noise = rng.normal(1, 0.02, (2, len(rows)))
    return rows.assign(
        debt=rows["debt"] * noise[0], **{"net income": rows["net income"] * noise[1]}
    )


def test_the_original_and_the_json_give_the_patch(regressor):
    patch = LLBoostRegressor(FrozenEstimator(regressor), protect=OLD)
    patch.fit(NEW[:10], Y_NEW[:10], must_fix=True)
    rules = Rules.from_json(patch.rules_.to_json())
    assert rules == patch.rules_
    assert [rule.name for rule in rules] == list(NEW.index[:10])
    again, rows = add_rules(regressor, rules), near(NEW[:10])
    assert type(again) is type(patch.estimator_)
    assert 0.3 < rules.covers(rows).any(axis=1).mean() < 1
    assert_allclose(again.predict(rows), patch.predict(rows), atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "model",
    [lgb.LGBMClassifier(**LGB), behind(one_hot(), ensemble.RandomForestClassifier(20))],
)
def test_a_classifiers_rules_give_the_same_probabilities(model, n_classes):
    old, new = (
        np.array(list("xyz"))[np.digitize(y, [0, 1][: n_classes - 1])]
        for y in (Y_OLD, Y_NEW)
    )
    model = clone(model).fit(OLD, old)
    patch = LLBoostClassifier(FrozenEstimator(model), protect=OLD)
    patch.fit(NEW[:20], new[:20], must_fix=True)
    again = add_rules(model, Rules.from_json(patch.rules_.to_json()))
    rows = near(NEW[:20])
    assert_allclose(again.predict_proba(rows), patch.predict_proba(rows), atol=1e-9)


def test_a_booster_comes_back_as_one_and_its_shap_values_add_up():
    rules = [
        Rule([Condition("town", "==", "b"), Condition("age", "<", 21)], np.log(1.08))
    ]
    model = lgb.LGBMRegressor(objective="gamma", **LGB).fit(OLD, np.exp(Y_OLD))
    text = add_rules(model.booster_, rules).model_to_string()
    booster, covered = lgb.Booster(model_str=text), Rules(rules).covers(UNSEEN)[:, 0]
    assert_allclose(booster.predict(UNSEEN) / model.predict(UNSEEN), 1 + 0.08 * covered)
    parts = shap.TreeExplainer(booster)(UNSEEN[covered])
    total = parts.values.sum(axis=1) + parts.base_values
    assert_allclose(total, booster.predict(UNSEEN[covered], raw_score=True))


def test_ordered_categories_are_found_without_rows():
    grades = pd.cut(OLD["age"], [0, 30, 50, 99], labels=["low", "mid", "top"])
    model = lgb.LGBMRegressor(**LGB).fit(X := OLD.assign(grade=grades), Y_OLD)
    rules = Rules(
        [Rule([Condition("grade", "!=", "mid"), Condition("town", "==", "c")], 1)]
    )
    assert_allclose(
        add_rules(model, rules).predict(X) - model.predict(X),
        rules.covers(X)[:, 0],
        atol=1e-9,
    )


@pytest.mark.parametrize(
    ("condition", "change", "cause"),
    [
        (Condition("agee", "<", 21), -1, "no column 'agee'.*'age'"),
        (Condition("town", "==", "B "), 1, "category 'b'"),
        (Condition("town", ">", 1), 1, "holds categories"),
        (Condition("age", "==", "young"), 1, "holds numbers"),
        (Condition("age", "<", 21), 1, "monotone constraint on 'age'"),
        (Condition("age", "in", [30]), 1, "monotone constraint on 'age'"),
        (Condition("debt", "<", 0), {"a": 1}, "changes 'a'"),
    ],
)
def test_a_rule_that_the_model_cannot_take_is_refused_by_name(condition, change, cause):
    model = lgb.LGBMRegressor(monotone_constraints=[1, 0, 0, 0], **LGB).fit(OLD, Y_OLD)
    agrees = Rule([Condition("age", "<", 21)], -20)
    assert add_rules(model, [agrees]).predict(OLD[OLD["age"] < 21]).max() < -15
    with pytest.raises(ValueError, match=f"'T-17' at index 1.*{cause}"):
        add_rules(model, [agrees, Rule([condition], change, name="T-17")])


def test_what_an_imputer_or_a_constraint_forbids_is_refused():
    imputed = behind(one_hot(), Ridge(), SimpleImputer()).fit(OLD, Y_OLD)
    with pytest.raises(ValueError, match="Set or_missing=True"):
        add_rules(imputed, [Rule([Condition("debt", "<", 1)], 1)])
    apart = lgb.LGBMRegressor(interaction_constraints=[[0], [1, 2, 3]], **LGB).fit(
        OLD, Y_OLD
    )
    with pytest.raises(ValueError, match="interaction"):
        add_rules(apart, [Rule([Condition("debt", "<", 1), Condition(0, ">", 30)], 1)])
    patch = LLBoostRegressor(FrozenEstimator(apart), protect=OLD, ignore_columns="age")
    assert patch.fit(NEW[:3], Y_NEW[:3], must_fix=True).status_ == "boosted"


def test_json_gives_back_every_type_of_category():
    values = ["é\n", "", 10, 2**70, True, 0.1 + 0.2, -0.0, np.inf, np.float32(0.1)]
    values += [b"\xff", Decimal("1.10"), ("a", 1), datetime.date(2020, 2, 29)]
    values += [datetime.timedelta(1, 2, 3), pd.Timedelta(1), pd.Period("2020Q1")]
    values += [pd.Timestamp("2020-01-01 00:00:00.000000001", tz="UTC")]
    values += [pd.Interval(-np.inf, 0.1), np.datetime64("2020-01-01", "ns")]
    rules = Rules(Rule([Condition("c", "in", [v])], {v: 1 / 3}, name=v) for v in values)
    loaded = Rules.from_json(rules.to_json())
    assert loaded == rules == pickle.loads(pickle.dumps(rules))
    assert [repr(rule.name) for rule in loaded] == [repr(rule.name) for rule in rules]
    assert loaded[-1].name == datetime.datetime(2020, 1, 1)


def test_version_1_of_the_json_keeps_its_meaning():
    text = """{"version": 1, "rules": [
        {"name": "T-1", "position": 3, "change": [["a", 0.5], ["b", -1]],
         "conditions": [
            {"column": "age", "operator": "<=", "value": 20.5, "or_missing": true},
            {"column": 2, "operator": "in", "value": [
                "x", {"type": "date", "arguments": ["2020-02-29"]}]}]},
        {"change": 2,
         "conditions": [{"column": "debt", "operator": "is", "value": null}]}
    ]}"""
    conditions = [
        Condition("age", "<=", 20.5, or_missing=True),
        Condition(2, "in", ["x", datetime.date(2020, 2, 29)]),
    ]
    assert Rules.from_json(text.encode("utf-8-sig")) == [
        Rule(conditions, {"a": 0.5, "b": -1.0}, name="T-1", position=3),
        Rule([Condition("debt", "is", None)], 2.0),
    ]


def edited(old, new):
    text = Rules([Rule([Condition("age", "<", 21)], -2.0, name="T-17")]).to_json()
    assert old in text
    return text.replace(old, new)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (edited('"operator"', '"op"'), "T-17.*key 'op'"),
        (edited('"<"', '"=<"'), "T-17.*operator '=<'"),
        (edited("21", '"21"'), "T-17.*finite number"),
        (edited("21", "NaN"), "T-17.*finite number"),
        (edited("-2.0", '"-2"'), "T-17.*change is"),
        (edited("false", '"no"'), "T-17.*or_missing"),
        (edited('"age"', "null"), "T-17.*A column"),
        (edited("-2.0,", '-2.0, "change": 1,'), "'change' stands twice.*T-17"),
        (edited("false", "false,"), "not valid JSON.*line"),
        (edited('"version": 1', '"version": 2'), "upgrade"),
        ("[" * 100_000, "not valid JSON"),
        (json.dumps({"version": 1, "rules": [{}] * 10_001}), "at most 10,000 rules"),
    ],
    ids=range(12),
)
def test_a_wrong_edit_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        Rules.from_json(text)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"][: 1 + STORES_CATEGORIES])
@pytest.mark.parametrize("seed", [0, 1])
def test_weeks_of_fixes_and_withdrawals_need_only_the_file_and_the_json(
    library, seed, tmp_path
):
    def load(name):
        kind = lgb.Booster if library == "lightgbm" else xgb.Booster
        return wrap_booster(kind(model_file=tmp_path / name), threshold=0.3)

    rng, labels = np.random.default_rng(seed), (Y_NEW > 0) * 1
    if library == "lightgbm":
        booster = lgb.LGBMClassifier(**LGB).fit(OLD, Y_OLD > 0).booster_
    else:
        booster = xgb.XGBClassifier(**XGB).fit(OLD, Y_OLD > 0).get_booster()
    booster.save_model(tmp_path / "original.json")
    original, text = load("original.json"), Rules().to_json()
    assert_array_equal(original.predict(NEW), original.predict_proba(NEW)[:, 1] >= 0.3)
    wrong = rng.permutation(np.flatnonzero(original.predict(NEW) != labels))
    for week in np.split(wrong[:24], 4):
        kept = [rule for rule in Rules.from_json(text) if rng.random() > 0.25]
        patch = LLBoostClassifier(
            load("original.json"), protect=OLD, rules=kept, ignore_columns=["age"]
        )
        text = patch.fit(NEW.iloc[week], labels[week], must_fix=True).rules_.to_json()
        patch.estimator_.booster_.save_model(tmp_path / "served.json")

        served, rules = load("served.json"), Rules.from_json(text)
        assert rules[: len(kept)] == kept
        needed = week[~Rules(kept).covers(NEW.iloc[week]).any(axis=1)]
        assert [rule.name for rule in rules[len(kept) :]] == list(NEW.index[needed])
        assert "age" not in {c.column for rule in rules for c in rule.conditions}
        in_force = NEW.index.isin([rule.name for rule in rules])
        assert_array_equal(served.predict(NEW)[in_force], labels[in_force])
        withdrawn = NEW.iloc[wrong[:24]][
            ~rules.covers(NEW.iloc[wrong[:24]]).any(axis=1)
        ]
        for rows in OLD, withdrawn:
            assert_array_equal(
                served.decision_function(rows), original.decision_function(rows)
            )
        covered = rules.covers(rows := near(NEW[in_force], 30))
        moved = served.decision_function(rows) - original.decision_function(rows)
        assert covered.sum(axis=1).max() == 1
        assert_allclose(moved, covered @ [rule.change for rule in rules], atol=1e-5)


def test_new_boxes_and_learned_trees_stay_out_of_rules_in_force(regressor):
    old = OLD[OLD["age"] >= 25]
    young = Rule([Condition("age", "<", 25), Condition("town", "!=", "a")], 0.5)
    first = LLBoostRegressor(FrozenEstimator(regressor), protect=old, rules=[young])
    fixed = NEW[NEW["age"] >= 25][:5]
    rules = first.fit(fixed, np.full(5, 9.0), must_fix=True).rules_
    edge = fixed[:1].assign(age=25, town=pd.Categorical(["b"], TOWNS))
    X = pd.concat([edge, NEW.assign(debt=NEW["debt"] + 3)])
    patch = clone(first).set_params(rules=rules, max_trees=5, random_state=0)
    patch.fit(X, np.r_[-9, Y_NEW + 5], must_fix=np.arange(201) == 0)

    assert patch.rules_[:6] == rules
    assert patch.predict(edge) == pytest.approx(-9, abs=1e-4)
    rows = pd.concat([UNSEEN, X, near(fixed), edge.assign(age=24)])
    covered, moved = rules.covers(rows), patch.predict(rows) - regressor.predict(rows)
    inside = covered.any(axis=1)
    assert_allclose(
        moved[inside], covered[inside] @ [r.change for r in rules], atol=1e-5
    )
    assert np.mean(moved[~inside] != 0) > 0.03
    assert_array_equal(patch.predict(old), regressor.predict(old))


def test_a_rule_in_force_that_breaks_a_promise_is_named():
    model = FrozenEstimator(lgb.LGBMClassifier(**LGB).fit(OLD, Y_OLD > 0))
    rule = Rule([Condition("age", "<", 25)], -20, name="too young")
    patch, adult = LLBoostClassifier(model, protect=OLD, rules=[rule]), NEW["age"] >= 25
    with pytest.raises(ConflictError, match=r"'too young'.*protected") as caught:
        patch.fit(NEW[adult][:5], [True] * 5, must_fix=True)
    assert_array_equal(caught.value.protected_rows, np.flatnonzero(OLD["age"] < 25))
    patch.set_params(protect=OLD[OLD["age"] >= 25])
    with pytest.raises(ConflictError, match=r"'too young'.*new rows") as caught:
        patch.fit(NEW[:40], [True] * 40, must_fix=True)
    assert_array_equal(caught.value.rows, np.flatnonzero(~adult[:40]))
    patch.set_params(holdout=UNSEEN, max_change_rate=0.01)
    for must_fix in True, None:
        with pytest.raises(ConflictError, match="max_change_rate"):
            patch.fit(NEW[adult], Y_NEW[adult] > 0, must_fix=must_fix)
    patch.set_params(max_change_rate=0.2).fit(NEW[adult][:5], [True] * 5, must_fix=True)
    assert (
        patch.change_rate_
        == np.mean(patch.predict(UNSEEN) != model.predict(UNSEEN))
        > 0.05
    )


def test_partial_fit_keeps_earlier_rules_also_while_it_learns():
    model = FrozenEstimator(lgb.LGBMClassifier(**LGB).fit(OLD, Y_OLD > 0))
    patch, earlier = (
        LLBoostClassifier(model, protect=OLD, max_trees=5, random_state=0),
        [],
    )
    for seed in 3, 4, 5:
        X, y = loans(100, seed)
        X["debt"] += 3 * (np.arange(100) >= 8)
        patch.partial_fit(
            X, (y > 0) & (np.arange(100) < 8), must_fix=np.arange(100) < 8
        )
        assert patch.rules_[: len(earlier)] == earlier
        last = [rule.name for rule in patch.rules_].index(f"T-{seed}-7")
        earlier = patch.rules_[: last + 1]
        patch = pickle.loads(pickle.dumps(patch))
    names = {f"T-{seed}-{i}" for seed in (3, 4, 5) for i in range(8)}
    assert {rule.name for rule in earlier} == names
    assert patch.n_trees_ > sum(bool(rule.change) for rule in patch.rules_)


@pytest.mark.parametrize(
    "method", [{"trees": True}, {"kernel": "laplacian", "gamma": 1e3}]
)
@pytest.mark.parametrize("ignored", [["town", "age"], [2, 0]])
def test_ignored_columns_are_not_read_through_any_transformer(method, ignored):
    parts = make_column_transformer(
        (PCA(1), ["age", "net income"]),
        (SimpleImputer(), ["debt"]),
        (one_hot(), ["town"]),
    )
    model = make_pipeline(parts, Ridge()).fit(OLD, Y_OLD)
    patch = LLBoostRegressor(
        FrozenEstimator(model),
        protect=OLD[:20].dropna(),
        ignore_columns=ignored,
        **method,
    )
    patch.fit(rows := NEW.dropna()[:3], [5, 6, 7], must_fix=True)
    other = rows.assign(age=99, town=rows["town"].iloc[::-1].to_numpy())
    first, second = (patch.predict(X) - model.predict(X) for X in (rows, other))
    assert_allclose(first, second)
    assert np.abs(first).min() > 1
    with pytest.raises(ValueError, match="ignore_columns has 'sex'"):
        patch.set_params(ignore_columns=["sex"]).fit(rows, [5, 6, 7])
    with pytest.raises(ValueError, match="cannot ignore columns"):
        patch.set_params(trees=False, kernel=None).fit(rows, [5, 6, 7])


def test_a_review_counts_each_rules_rows_and_keeps_names_as_text():
    model = lgb.LGBMClassifier(**LGB).fit(OLD, Y_OLD > 0)
    rules = [Rule([Condition("age", "<", 25)], -20, name="<script>é"), Rule([], 0)]
    after, truth = add_rules(model, rules), Y_UNSEEN > 0
    report = compare_models(model, after, UNSEEN, truth, rules=rules)
    young, was = UNSEEN["age"].to_numpy() < 25, model.predict(UNSEEN)
    expected = young, young & was, young & was & ~truth, young & was & truth
    for name, marks in zip(
        ("covered", "changed", "fixed", "broken"), expected, strict=True
    ):
        assert_array_equal(getattr(report.rules[0], name), np.flatnonzero(marks))
    assert not len(report.rules[1].covered)
    page = report.to_html()
    assert "&lt;script&gt;&#233;" in page
    assert "<script" not in page
    assert f"<td>{young.sum()}</td>" in page


def test_a_review_finds_rules_on_columns_that_a_transformer_makes():
    numbers = [OLD[NUMBERS].fillna(0), NEW[NUMBERS].fillna(0)]
    model = make_pipeline(StandardScaler(), PCA(), lgb.LGBMRegressor(**LGB)).fit(
        numbers[0], Y_OLD
    )
    patch = LLBoostRegressor(FrozenEstimator(model), protect=numbers[0])
    rules = patch.fit(numbers[1][:3], Y_NEW[:3], must_fix=True).rules_
    report = compare_models(model, add_rules(model, rules), numbers[1][:3], rules=rules)
    assert [each.changed.tolist() for each in report.rules] == [[0], [1], [2]]
    with pytest.raises(ValueError, match="no column 'pca"):
        rules.covers(numbers[1])
