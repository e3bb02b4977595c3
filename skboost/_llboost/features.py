"""Rows as they reach the head."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skboost._llboost.device import HostArray
from skboost._llboost.inputs import FEATURE_FORMAT, Sample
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


def features_of(model: Any, sample: Sample) -> Features:
    """Pass a sample through the model's transformers, and then through its head."""
    X = sample.X
    for transformer in transformers(model):
        X = transformer.transform(X)
    # Rows that went through no transformer have been checked already.
    finite = bool(transformers(model))
    matrix = check_array(X, ensure_all_finite=finite, input_name="X", **FEATURE_FORMAT)
    outputs = outputs_of(layers(model)[-1], X)
    return Features(replace(sample, X=X), matrix, outputs)
