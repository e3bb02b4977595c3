"""A weighted sum of kernels, as a correction. Pickles name the classes here."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.data.samples import count_rows, take_rows
from skboost._llboost.heads.corrected import CorrectedClassifier, CorrectedRegressor
from skboost._llboost.heads.kernel.points import Standardiser, kernel_matrix

__all__ = ["CorrectedClassifier", "CorrectedRegressor", "Correction"]


@dataclass(frozen=True, repr=False)
class Correction:
    """A weighted sum of kernels around ``points``, which are standardised rows.

    A row whose correction is at most ``negligible`` gets none. So the sum's rounding
    cannot tip a tie between classes, nor turn a probability of 0 into another.
    """

    standardiser: Standardiser
    kernel: Any
    length_scale: float
    points: HostArray
    coefficients: HostArray
    negligible: float

    def __repr__(self) -> str:
        return f"Correction({self.kernel!r}, n_points={len(self.points)})"

    def __call__(self, features: Any) -> HostArray:
        """Return the correction of each row: (n_rows, n_outputs)."""
        n_rows = count_rows(features)
        values = np.empty((n_rows, self.coefficients.shape[1]))
        for rows in block_slices(n_rows, max(self.points.shape) // 4):
            block = take_rows(features, np.arange(rows.start, rows.stop))
            points = self.standardiser(block)
            kernel = kernel_matrix(self.kernel, self.length_scale, points, self.points)
            values[rows] = kernel @ self.coefficients
        values[np.abs(values).max(axis=1) <= self.negligible] = 0
        return values
