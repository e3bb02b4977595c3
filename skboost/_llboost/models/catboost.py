"""CatBoost's models, from all the parameters that they were trained with."""

import copy
from typing import Any

from scipy.special import logit

from skboost._llboost.core import objectives
from skboost._llboost.core.objectives import Layout, Objective

_OBJECTIVES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("RMSE", "MultiRMSE", "MultiRMSEWithMissingValues")},
    "MAE": objectives.MEDIAN,
    "Quantile": {"loss": "quantile"},
    "MultiQuantile": {"loss": "quantile"},
    "Expectile": {"loss": "expectile"},
    "Huber": objectives.HUBER,
    "LogCosh": objectives.HUBER,
    "MAPE": objectives.MAPE,
    "RMSPE": {"relative": 2},
    "Lq": objectives.OTHER_LOSS,
    "PythonUserDefinedPerObject": objectives.OTHER_LOSS,
    "PythonUserDefinedMultiTarget": objectives.OTHER_LOSS,
    "Poisson": objectives.POISSON,
    "Tweedie": objectives.TWEEDIE,
    "LogLinQuantile": {"refusal": "it predicts the logarithm of its targets"},
    "RMSEWithUncertainty": {"refusal": "it predicts a variance, which has no target"},
    **dict.fromkeys(["Cox", "SurvivalAft"], objectives.SURVIVAL),
    **dict.fromkeys(["Logloss", "CrossEntropy", "Focal"], objectives.SIGMOID),
    "MultiClass": objectives.SOFTMAX,
    "MultiClassOneVsAll": objectives.ONE_VS_REST,
    **{
        name: {"refusal": "it gives a row several labels"}
        for name in ("MultiLogloss", "MultiCrossEntropy")
    },
}


def read(model: Any) -> Objective:
    """Read a ``CatBoostRegressor`` or a ``CatBoostClassifier``."""
    parameters = model.get_all_params()
    name, _, options = parameters["loss_function"].partition(":")
    settings = dict(option.split("=") for option in options.split(";") if option)
    fields = _OBJECTIVES.get(name, objectives.UNKNOWN)
    held: dict[str, Any] = {"power": float(settings.get("variance_power", 0))}
    if fields.get("loss") in ("quantile", "expectile"):
        held["levels"] = tuple(map(float, settings.get("alpha", "0.5").split(",")))
    if weights := parameters.get("class_weights"):
        held["class_weights"] = tuple(weights)
    if hasattr(model, "predict_proba"):
        held["threshold"] = float(logit(model.get_probability_threshold()))
        if name.startswith("Python"):  # its scores are still read as logits
            fields = (
                objectives.SIGMOID if len(model.classes_) <= 2 else objectives.SOFTMAX
            )
    if model.get_embedding_feature_indices():
        fields = {"refusal": "it has columns of embeddings, which cannot be compared"}
    words = model.get_cat_feature_indices() + model.get_text_feature_indices()
    signs = parameters.get("monotone_constraints", {})
    unused = (j for j, w in parameters.get("feature_weights", {}).items() if not w)
    layout = Layout(
        ignored=tuple(map(int, (*parameters.get("ignored_features", ()), *unused))),
        names=tuple(model.feature_names_),
        **objectives.directions({int(j): sign for j, sign in signs.items()}),
        categorical=tuple(sorted(words)),
        as_text=True,
        float32=True,
    )
    return Objective("catboost", name, layout=layout, **held | fields)


def raw_scores(model: Any, X: Any) -> Any:
    """Return the sums of the trees."""
    return model.predict(X, prediction_type="RawFormulaVal")


def safe_copy(last: Any) -> Any:
    """Return a deep copy of any last step, which shares a CatBoost model of text.

    CatBoost 1.2.10 crashes the process if a copy of such a model is saved or pickled.
    """
    model = getattr(last, "uncorrected", last)
    has_text = (
        hasattr(model, "get_text_feature_indices") and model.get_text_feature_indices()
    )
    return copy.deepcopy(last, {id(model): model} if has_text else {})
