"""Protected outputs stay. Solvers keep this promise by searching the null space."""

from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import Array
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.drift import largest

TOLERANCE = 1e-9


class KeepOutputs(Constraint):
    """No score moves by more than ``TOLERANCE`` of the largest, or ``allowance``."""

    def __init__(self, allowance: float) -> None:
        self.allowance = allowance

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        xp = array_namespace(before.scores)
        allowed = xp.maximum(TOLERANCE * xp.max(xp.abs(before.scores)), self.allowance)
        return largest(after.scores - before.scores) - allowed
