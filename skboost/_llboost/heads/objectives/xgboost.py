"""XGBoost's models, from their configuration and their JSON."""

import json
import math
import re
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from skboost._llboost.heads.objectives import record
from skboost._llboost.heads.objectives.record import Layout, Objective

_OBJECTIVES: dict[str, dict[str, Any]] = {
    "reg:squarederror": {},
    "reg:squaredlogerror": record.OTHER_LOSS,
    "reg:absoluteerror": record.MEDIAN,
    "reg:quantileerror": {"loss": "quantile"},
    "reg:expectileerror": {"loss": "expectile"},
    "reg:pseudohubererror": record.HUBER,
    "count:poisson": record.POISSON,
    "reg:gamma": record.GAMMA,
    "reg:tweedie": record.TWEEDIE,
    "reg:logistic": record.SIGMOID,
    "binary:logistic": record.SIGMOID,
    "binary:hinge": {"loss": "hinge", "response": "step"},
    "binary:logitraw": {
        "refusal": "it gives log-odds for probabilities, and cuts them at 0.5. Train "
        "with 'binary:logistic', which grows the same trees"
    },
    "multi:softmax": record.SOFTMAX,
    "multi:softprob": record.SOFTMAX,
    **dict.fromkeys(["rank:ndcg", "rank:map", "rank:pairwise"], record.RANKING),
    **dict.fromkeys(["survival:cox", "survival:aft"], record.SURVIVAL),
}

# With so many splits on a column, all monotone in one direction, that was no chance.
MIN_MONOTONE_SPLITS = 20
INFERRED = (
    "XGBoost's files do not record monotone constraints, so they were read from the "
    "trees. If there were none, set the model's monotone_constraints to zeros."
)


def read(model: Any) -> Objective:
    """Read one of the scikit-learn wrappers, or a ``Booster``."""
    booster = _booster(model)
    learner = json.loads(booster.save_config())["learner"]
    name, settings = learner["objective"]["name"], _flat(learner["objective"])
    fields = _OBJECTIVES.get(name, record.UNKNOWN)
    # The configuration names the default in place of a function.
    if callable(getattr(model, "objective", None)) and not fields:
        name, fields = "custom", record.OTHER_LOSS
    levels = _numbers(
        settings.get("quantile_alpha", settings.get("expectile_alpha", ""))
    )
    if "expectile" in name and len(levels) > 1:
        fields = {"refusal": "its scores are the steps between its expectiles"}
    held: dict[str, Any] = {
        "levels": levels,
        "power": float(settings.get("tweedie_variance_power", 0)),
        "positive_weight": float(settings.get("scale_pos_weight", 1)),
    }
    training = _flat(learner["gradient_booster"])
    signs = _numbers(training.get("monotone_constraints", ""))
    monotone = tuple(np.flatnonzero(signs).tolist())
    # Training sets up a metric. A booster without one is from a file, or else unusual.
    inferred = () if signs or learner["metrics"] else _monotone(booster)
    groups = json.loads(training.get("interaction_constraints") or "[]")
    kinds = booster.feature_types or ()
    categorical = tuple(j for j, kind in enumerate(kinds) if kind == "c")
    missing = getattr(model, "missing", None)
    layout = Layout(
        monotone=monotone or inferred,
        hint=INFERRED * bool(inferred),
        interactions=tuple(map(tuple, groups)),
        categorical=categorical,
        categories=_categories(booster, categorical) if categorical else (),
        takes_codes=True,
        missing=math.nan if missing is None else float(missing),
        absent_is_gap=True,
        float32=True,
    )
    return Objective("xgboost", name, layout=layout, **held | fields)


def raw_scores(model: Any, X: Any) -> Any:
    """Return the margins, up to the best iteration if training stopped early."""
    if hasattr(model, "get_booster"):
        return model.predict(X, output_margin=True)
    return _booster(model).inplace_predict(X, predict_type="margin")


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Count the model's categorical columns. It checks their names itself."""
    return list(_booster(model).feature_types or ()).count("c")


def _monotone(booster: Any) -> tuple[int, ...]:
    """Find the columns that look constrained, from the trees alone.

    Under a constraint, every leaf on one side of a split is at most every leaf on the
    other side.
    """
    directions = defaultdict(list)
    for tree in _forest(booster)["trees"]:
        low, high = (list(tree["split_conditions"]) for _ in range(2))  # leaves' values
        children = zip(tree["left_children"], tree["right_children"], strict=True)
        for node, (left, right) in reversed(list(enumerate(children))):
            if left > 0 and int(tree["tree_param"]["size_leaf_vector"]) <= 1:
                rises, falls = high[left] <= low[right], low[left] >= high[right]
                numeric = not tree["split_type"][node]
                directions[tree["split_indices"][node]].append(
                    (rises and numeric, falls and numeric)
                )
                low[node] = min(low[left], low[right])
                high[node] = max(high[left], high[right])
    return tuple(
        column
        for column, splits in sorted(directions.items())
        if len(splits) >= MIN_MONOTONE_SPLITS and np.all(splits, axis=0).any()
    )


def _forest(booster: Any) -> dict[str, Any]:
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    return trees.get("gbtree", trees)["model"]


def _booster(model: Any) -> Any:
    if hasattr(model, "get_booster"):
        return model.get_booster()
    return getattr(model, "booster_", model)


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    """Gather nested settings, whose sections differ between boosters and versions."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flat(value) if isinstance(value, dict) else {name: value}
    return flat


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, re.findall(r"[^\s,()\[\]]+", text)))


def _categories(booster: Any, columns: tuple[int, ...]) -> tuple[tuple[Any, ...], ...]:
    """Return the values that XGBoost keeps, since 3.1, if it was fitted on a table."""
    stored = _forest(booster).get("cats", {}).get("enc")
    return tuple(_values(stored[j]) for j in columns) if stored else ()


def _values(column: dict[str, Any]) -> tuple[Any, ...]:
    if "offsets" not in column:
        return tuple(column["values"])
    text = bytes(byte % 256 for byte in column["values"])
    return tuple(
        text[a:b].decode(errors="replace") for a, b in pairwise(column["offsets"])
    )
