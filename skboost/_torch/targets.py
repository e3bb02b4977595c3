"""What a network's labels mean: values, one class a row, or several."""

from typing import Any, Literal, TypeAlias

import numpy as np

Kind: TypeAlias = Literal["values", "classes", "labels"]

# The names that Hugging Face's configs give to the three.
PROBLEM_TYPES: dict[Any, Kind] = {
    "regression": "values",
    "single_label_classification": "classes",
    "multi_label_classification": "labels",
}


def read_targets(
    y: Any, n_outputs: int, link: str | None, config: Any, classify: bool | None
) -> tuple[Kind, Any]:
    """Return their kind and the targets; ``classify`` is the user's word, if any."""
    kind = PROBLEM_TYPES.get(getattr(config, "problem_type", None))
    if y is None:
        if link == "sigmoid":
            return kind or ("labels" if n_outputs > 1 else "classes"), None
        return kind or ("classes" if n_outputs > 1 else "values"), None
    binary = y.dtype.kind not in "fiu" or bool(np.isin(y, (0, 1)).all())
    if classify is None and kind is None:
        classify = binary if n_outputs == 1 or y.size > len(y) else True
    if classify is False or (classify is None and kind == "values"):
        return "values", y
    if y.size == len(y):
        return "classes", y.reshape(len(y))
    one_hot = np.allclose(y.sum(axis=1), 1) and link != "sigmoid"
    if kind == "classes" or (one_hot and kind != "labels"):
        return "classes", y.argmax(axis=1)
    return "labels", y.astype(int)
