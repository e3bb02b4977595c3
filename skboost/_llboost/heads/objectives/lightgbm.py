"""LightGBM's models, from their text, which has each objective by one name."""

import json
import math
import re
from typing import Any

from skboost._llboost.heads.objectives import record
from skboost._llboost.heads.objectives.record import Layout, Objective

_OBJECTIVES: dict[str, dict[str, Any]] = {
    "regression": {},
    "regression_l1": record.MEDIAN,
    "quantile": {"loss": "quantile"},
    "huber": record.HUBER,
    "fair": record.HUBER,
    "mape": record.MAPE,
    "custom": record.OTHER_LOSS,
    "poisson": record.POISSON,
    "gamma": record.GAMMA,
    "tweedie": record.TWEEDIE,
    "binary": record.SIGMOID,
    "cross_entropy": record.SIGMOID,
    "cross_entropy_lambda": {
        "refusal": "it predicts an intensity, which is not on its targets' scale"
    },
    "multiclass": record.SOFTMAX,
    "multiclassova": record.ONE_VS_REST,
    **dict.fromkeys(["lambdarank", "rank_xendcg"], record.RANKING),
}


def read(model: Any) -> Objective:
    """Read one of the scikit-learn wrappers, or a ``Booster``."""
    booster = getattr(model, "booster_", model)
    text = booster.model_to_string(num_iteration=1)
    header = dict(re.findall(r"^(\w+)=(.*)$", text.partition("\nTree=")[0], re.M))
    settings = dict(re.findall(r"^\[(\w+): (.*)\]$", text, re.M))
    name, *options = header.get("objective", "custom").split()
    held: dict[str, Any] = {"class_weights": getattr(model, "class_weight", None)}
    for option in options:
        if option == "sqrt":
            held["response"] = "square"
        elif option.startswith("sigmoid:"):
            held["scale"] = float(option.removeprefix("sigmoid:"))
    if name in ("quantile", "tweedie") and not settings:
        held["refusal"] = "its file has lost the section of parameters"
    elif name == "quantile":
        held["levels"] = (float(settings["alpha"]),)
    elif name == "tweedie":
        held["power"] = float(settings["tweedie_variance_power"])
    elif name in ("binary", "multiclassova") and settings.get("is_unbalance") == "1":
        held["class_weights"] = "balanced"
    elif name == "binary":
        held["positive_weight"] = float(settings.get("scale_pos_weight", 1))
    held["has_offset"] = _has_offset(text, name, settings)
    fields = held | _OBJECTIVES.get(name, record.UNKNOWN)
    return Objective(
        "lightgbm", name, layout=_layout(booster, header, settings), **fields
    )


def raw_scores(model: Any, X: Any) -> Any:
    """Return the raw scores, up to the best iteration if training stopped early."""
    # The library's own wrapper makes booster_ a property, and is asked itself.
    return vars(model).get("booster_", model).predict(X, raw_score=True)


def check_table(model: Any, names: tuple[str, ...] | None) -> int:
    """Raise for other column names, which LightGBM itself would take by position.

    Return the number of columns whose categories the model has stored.
    """
    booster = getattr(model, "booster_", model)
    own = booster.feature_name()
    given = [name.replace(" ", "_") for name in names or own]
    if given != own and own[0] != "Column_0":
        raise ValueError(
            f"The rows have the columns {given}, but LightGBM was trained on {own}, "
            "and goes by position. Select its column names, in that order."
        )
    return len(booster.pandas_categorical or ())


def _has_offset(text: str, name: str, settings: dict[str, str]) -> bool:
    """Tell from the first tree whether training had an ``init_score``.

    Without one, that tree takes in the targets' average, and records no shrinkage.
    Neither happens if that average is exactly 0, but then the root's value is 0 too.
    """
    first = dict(re.findall(r"^(shrinkage|internal_value)=(\S+)", text, re.M)[1::-1])
    plain = settings.get("boosting") == "gbdt" and settings["boost_from_average"] == "1"
    if not plain or float(first.get("shrinkage", 1)) == 1:
        return False
    if name in ("poisson", "gamma", "tweedie", "multiclass"):
        return True
    every_row = settings["bagging_freq"] == "0" and "goss" not in settings.values()
    moved = abs(float(first.get("internal_value", 0))) > 1e-6
    return name in ("regression", "binary", "cross_entropy") and every_row and moved


def _layout(booster: Any, header: dict[str, str], settings: dict[str, str]) -> Layout:
    signs = header.get("monotone_constraints", "").split()
    # A column of numbers has a range, and one that was constant has "none".
    ranges = header["feature_infos"].split()
    declared = settings.get("categorical_feature", "").split(",")
    categorical = [
        j
        for j, values in enumerate(ranges)
        if (str(j) in declared if values == "none" else values[0] != "[")
    ]
    weights = json.loads(f"[{settings.get('feature_contri', '')}]")
    groups = json.loads(f"[{settings.get('interaction_constraints', '')}]")
    # A column that no constraint lists is never used.
    listed = {j for group in groups for j in group} or range(len(ranges))
    unused = (
        j for j in range(len(ranges)) if j not in listed or weights[j : j + 1] == [0]
    )
    return Layout(
        ignored=tuple(unused),
        interactions=tuple(map(tuple, groups)),
        monotone=tuple(j for j, sign in enumerate(signs) if sign != "0"),
        categorical=tuple(categorical),
        categories=tuple(map(tuple, booster.pandas_categorical or ())),
        takes_codes=True,
        missing=0.0 if settings.get("zero_as_missing") == "1" else math.nan,
        gap=0.0 if settings.get("use_missing") == "0" else math.nan,
    )
