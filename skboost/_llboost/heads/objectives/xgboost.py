"""XGBoost's models, from their configuration and their JSON."""

import json
import math
import re
from itertools import pairwise
from typing import Any

import numpy as np

from skboost._llboost.heads.objectives import record
from skboost._llboost.heads.objectives.record import Layout, Objective

_OBJECTIVES: dict[str, dict[str, Any]] = {
    "reg:squarederror": {},
    "reg:squaredlogerror": record.SQUARED_INSTEAD,
    "reg:absoluteerror": record.MEDIAN,
    "reg:quantileerror": {"loss": "quantile"},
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


def read(model: Any) -> Objective:
    """Read one of the scikit-learn wrappers, or a ``Booster``."""
    booster = _booster(model)
    learner = json.loads(booster.save_config())["learner"]
    name, settings = learner["objective"]["name"], _flat(learner["objective"])
    fields = _OBJECTIVES.get(name, record.UNKNOWN)
    # The configuration names the default in place of a function.
    if callable(getattr(model, "objective", None)) and not fields:
        name, fields = "custom", record.SQUARED_INSTEAD
    held: dict[str, Any] = {
        "levels": _numbers(settings.get("quantile_alpha", "")),
        "power": float(settings.get("tweedie_variance_power", 0)),
        "positive_weight": float(settings.get("scale_pos_weight", 1)),
    }
    signs = _numbers(_flat(learner["gradient_booster"]).get("monotone_constraints", ""))
    kinds = booster.feature_types or ()
    categorical = tuple(j for j, kind in enumerate(kinds) if kind == "c")
    missing = getattr(model, "missing", None)
    layout = Layout(
        monotone=tuple(np.flatnonzero(signs).tolist()),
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
    booster = _booster(model)
    rounds = 0, int(booster.attr("best_iteration") or -1) + 1
    return booster.inplace_predict(X, iteration_range=rounds, predict_type="margin")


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
    trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc")
    return tuple(_values(stored[j]) for j in columns) if stored else ()


def _values(column: dict[str, Any]) -> tuple[Any, ...]:
    if "offsets" not in column:
        return tuple(column["values"])
    text = bytes(byte % 256 for byte in column["values"])
    return tuple(
        text[a:b].decode(errors="replace") for a, b in pairwise(column["offsets"])
    )
