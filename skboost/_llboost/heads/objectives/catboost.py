"""CatBoost's models, from all the parameters that they were trained with."""

from typing import Any

from scipy.special import logit

from skboost._llboost.heads.objectives import record
from skboost._llboost.heads.objectives.record import Layout, Objective

_OBJECTIVES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("RMSE", "MultiRMSE", "MultiRMSEWithMissingValues")},
    "MAE": record.MEDIAN,
    "Quantile": {"loss": "quantile"},
    "MultiQuantile": {"loss": "quantile"},
    "Expectile": {"loss": "expectile"},
    "Huber": record.HUBER,
    "LogCosh": record.HUBER,
    "MAPE": record.MAPE,
    "RMSPE": {"relative": 2},
    "Lq": record.OTHER_LOSS,
    "PythonUserDefinedPerObject": record.OTHER_LOSS,
    "PythonUserDefinedMultiTarget": record.OTHER_LOSS,
    "Poisson": record.POISSON,
    "Tweedie": record.TWEEDIE,
    "LogLinQuantile": {"refusal": "it predicts the logarithm of its targets"},
    "RMSEWithUncertainty": {"refusal": "it predicts a variance, which has no target"},
    **dict.fromkeys(["Cox", "SurvivalAft"], record.SURVIVAL),
    **dict.fromkeys(["Logloss", "CrossEntropy", "Focal"], record.SIGMOID),
    "MultiClass": record.SOFTMAX,
    "MultiClassOneVsAll": record.ONE_VS_REST,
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
    fields = _OBJECTIVES.get(name, record.UNKNOWN)
    held: dict[str, Any] = {"power": float(settings.get("variance_power", 0))}
    if fields.get("loss") in ("quantile", "expectile"):
        held["levels"] = tuple(map(float, settings.get("alpha", "0.5").split(",")))
    if weights := parameters.get("class_weights"):
        held["class_weights"] = tuple(weights)
    if hasattr(model, "predict_proba"):
        held["threshold"] = float(logit(model.get_probability_threshold()))
        if name.startswith("Python"):  # its scores are still read as logits
            fields = record.SIGMOID if len(model.classes_) <= 2 else record.SOFTMAX
    if model.get_embedding_feature_indices():
        fields = {"refusal": "it has columns of embeddings, which cannot be compared"}
    words = model.get_cat_feature_indices() + model.get_text_feature_indices()
    signs = parameters.get("monotone_constraints", {})
    unused = (j for j, w in parameters.get("feature_weights", {}).items() if not w)
    layout = Layout(
        ignored=tuple(map(int, (*parameters.get("ignored_features", ()), *unused))),
        names=tuple(model.feature_names_),
        monotone=tuple(sorted(int(j) for j, sign in signs.items() if sign)),
        categorical=tuple(sorted(words)),
        as_text=True,
        float32=True,
    )
    return Objective("catboost", name, layout=layout, **held | fields)


def raw_scores(model: Any, X: Any) -> Any:
    """Return the sums of the trees."""
    return model.predict(X, prediction_type="RawFormulaVal")
