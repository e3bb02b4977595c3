"""The outputs of members that the user has fitted, of whatever kind."""

import sys
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from skboost._star.coding import Coding
from skboost._star.hull import Array
from skboost._star.predictor import check_finite
from skboost._star.rows import Rows, count, take

# The least probability that a member of another kind may give: 0 has no logarithm.
PROBABILITY_FLOOR = 1e-15


def frozen_outputs(
    member: FrozenEstimator, given: Any, X: Rows, coding: Coding, index: int
) -> Array:
    """Return finite values or log-probabilities; the user holds ``X`` as ``given``."""
    model, name = member.estimator, f"member {index}"
    if (skorch := sys.modules.get("skorch")) and isinstance(model, skorch.NeuralNet):
        model, given = _ready_to_predict(model, X, name)
    if coding.classes is None:
        values = np.asarray(model.predict(given)).reshape(count(X), -1)
        if values.shape[1] != coding.n_outputs:
            raise ValueError(
                f"{name} has {values.shape[1]} output(s), but y has {coding.n_outputs}."
            )
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        return check_finite(values, name)
    if not hasattr(model, "predict_proba"):
        raise ValueError(f"{name} has no predict_proba: use CalibratedClassifierCV.")
    classes = np.asarray(model.classes_)
    order = np.argsort(classes)
    if classes[order].tolist() != coding.classes.tolist():
        raise ValueError(
            f"{name} has the classes {classes}, but y has {coding.classes}. "
            "Fit every member on the same classes."
        )
    probabilities = np.asarray(model.predict_proba(given))[:, order]
    return check_finite(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)), name)


def _ready_to_predict(net: Any, X: Rows, name: str) -> tuple[Any, Any]:
    """Return a twin of a skorch net, and the rows in the dtype that it takes."""
    import torch

    from skboost._star.outputs import as_input, probe

    if net.get_params_for("iterator_valid").get("shuffle"):
        raise ValueError(
            f"{name} shuffles its predictions: unset iterator_valid__shuffle."
        )
    twin = object.__new__(type(net))  # copy.copy would pickle the module
    vars(twin).update(vars(net))
    if net.iterator_valid is torch.utils.data.DataLoader:
        # It would draw from the global generator.
        vars(twin)["iterator_valid__generator"] = torch.Generator()
    # skorch converts neither DataFrames nor float64.
    return twin, as_input(X, probe(net, take(X, slice(8)))[0])
