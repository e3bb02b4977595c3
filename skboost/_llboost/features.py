"""Rows as they reach the head."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skboost._llboost.device import HostArray
from skboost._llboost.inputs import FEATURE_FORMAT, Sample
from skboost._llboost.networks import Opened, open_estimator
from skboost._llboost.probing import outputs_of
from skboost._llboost.wrappers import layers, transformers


@dataclass(frozen=True)
class Features:
    """A sample as the head takes it, the same as a matrix, and the head's outputs."""

    sample: Sample
    matrix: Any
    outputs: HostArray

    @property
    def weights(self) -> HostArray:
        """The sample's weights, or ones."""
        given = self.sample.weights
        return np.ones(len(self.outputs)) if given is None else given


def features_of(model: Any, *samples: Sample) -> tuple[Opened, list[Features]]:
    """Find the model's head, and pass the samples through all that comes before it."""
    opened, features = None, []
    for sample in samples:
        X = sample.X
        for transformer in transformers(model):
            X = transformer.transform(X)
        opened = opened or open_estimator(layers(model)[-1], X)
        X = opened.hidden(X)
        # Rows that arrive as they were given have been checked already.
        finite = X is not sample.X or bool(transformers(model))
        matrix = check_array(
            X, ensure_all_finite=finite, input_name="X", **FEATURE_FORMAT
        )
        features.append(
            Features(replace(sample, X=X), matrix, outputs_of(opened.head, X))
        )
    assert opened is not None
    return opened, features
