"""Rows as they reach the head."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.utils import check_array

from skboost._llboost.device import HostArray
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.inputs import Sample, is_mapped
from skboost._llboost.networks import Opened, open_estimator
from skboost._llboost.probing import spread_rows
from skboost._llboost.rows import FEATURE_FORMAT
from skboost._llboost.wrappers import layers, transformers


@dataclass(frozen=True)
class Features:
    """A sample as the head takes it, and the same as a matrix.

    A memory-mapped matrix is unchecked, and of any type, until it is read. Where only
    a ``subspace`` is known, the rows are those that stand for the real ones in it.
    """

    sample: Sample
    matrix: Any
    subspace: FeatureSubspace | None = None

    @property
    def weights(self) -> HostArray:
        """The sample's weights, or ones."""
        given = self.sample.weights
        return np.ones(self.matrix.shape[0]) if given is None else given

    def whole(self) -> Self:
        """Return the features with a matrix that is checked, and of floats."""
        if not is_mapped(self.matrix):
            return self
        return replace(self, matrix=_as_matrix(self.matrix))


def features_of(
    model: Any, *samples: Sample | FeatureSubspace
) -> tuple[Opened, list[Features]]:
    """Find the model's head, and pass the samples through all that comes before it."""
    opened, features = None, []
    for sample in samples:
        if isinstance(sample, FeatureSubspace):
            features.append(_stand_ins(sample))
            continue
        X = sample.X
        for transformer in transformers(model):
            X = transformer.transform(X)
        opened = opened or open_estimator(layers(model)[-1], X)
        X = opened.hidden(X)
        if is_mapped(X):
            _as_matrix(spread_rows(X))  # the head is probed on these
        matrix = X if is_mapped(X) else _as_matrix(X)
        features.append(Features(replace(sample, X=X), matrix))
    assert opened is not None
    return opened, features


def _stand_ins(subspace: FeatureSubspace) -> Features:
    summary = subspace._summary
    single = summary.precision > np.finfo(np.float64).eps
    rows = summary.rows.astype(np.float32 if single else np.float64, copy=False)
    return Features(Sample(rows, None, summary.weights), rows, subspace)


def _as_matrix(X: Any) -> Any:
    return check_array(X, input_name="X", **FEATURE_FORMAT)
