"""The three ways to give rows, and the heads that each of them can serve."""

import warnings
from typing import Any

from sklearn.utils.validation import check_is_fitted

from skboost._llboost import wrappers
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.networks import is_network, is_skorch


def check_way(
    model: Any, protect: Any, X_val: Any, y_val: Any, sample_weight_val: Any
) -> None:
    """Raise unless the arguments name exactly one way, which suits ``model``."""
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    if X_val is None and sample_weight_val is not None:
        raise ValueError("sample_weight_val needs X_val and y_val.")
    if X_val is not None and protect is not None:
        raise ValueError(
            "Give X_val or protect, not both. With protect, pass the validation "
            "rows as X; with X_val, pass the protected rows as X."
        )
    head = wrappers.layers(model)[-1]
    if wrappers.is_frozen(model):
        check_is_fitted(model)
        if X_val is None and protect is None:
            raise ValueError(
                "A frozen head needs to know which rows to protect. Either call "
                "fit(X_train, y_train, X_val=..., y_val=...), or set "
                "protect=X_train and call fit on the validation rows."
            )
    elif protect is not None or is_skorch(head):
        raise ValueError(
            "With protect, or a skorch net, the head must be fitted already: wrap "
            "it in sklearn.frozen.FrozenEstimator."
        )
    elif wrappers.is_fitted(model):
        warnings.warn(
            "The head is already fitted, but will be cloned and fitted again. To "
            "boost it as it is, wrap it in sklearn.frozen.FrozenEstimator.",
            UserWarning,
            stacklevel=4,
        )
    transforms = wrappers.transformers(model) or is_network(head)
    if isinstance(protect, FeatureSubspace) and transforms:
        raise ValueError(
            "A FeatureSubspace cannot pass through a Pipeline's transformers or a "
            "network's hidden layers. Either set protect to the rows, or boost the "
            "last step alone, and summarise the features that it takes."
        )


def resolve_preserve(preserve: str, protect: Any) -> str:
    """Leave only the guarantees that what is known of the protected rows allows."""
    if not isinstance(protect, FeatureSubspace):
        return preserve
    if preserve == "labels":
        raise ValueError(
            "preserve='labels' needs the protected rows, and a FeatureSubspace does "
            "not hold them. Set protect to the rows, or use preserve='outputs'."
        )
    return "outputs"
