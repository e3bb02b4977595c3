"""Protected outputs stay. Solvers keep this promise by searching the null space."""

from dataclasses import dataclass

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.base import Constraint, Outputs

TOLERANCE = 1e-9


@dataclass(frozen=True)
class KeepOutputs(Constraint):
    """No score moves by more than ``TOLERANCE`` of the largest, or ``rounding``."""

    rounding: float

    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        allowed = max(TOLERANCE * np.abs(before.scores).max(), self.rounding)
        return ~(np.abs(after.scores - before.scores) <= allowed).all(axis=0)
