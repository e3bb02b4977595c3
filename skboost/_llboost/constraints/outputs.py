"""Protected outputs stay. Solvers keep this promise by searching the null space."""

from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import Array
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.drift import largest

TOLERANCE = 1e-9
# A probability may be float32, whatever the scores are.
PROBABILITY_TOLERANCE = 1e-6


class KeepOutputs(Constraint):
    """No score moves by more than ``TOLERANCE`` of the largest, or ``allowance``.

    Nor does a probability.
    """

    def __init__(self, allowance: float) -> None:
        self.allowance = allowance

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        xp = array_namespace(before.scores)
        allowed = xp.maximum(TOLERANCE * xp.max(xp.abs(before.scores)), self.allowance)
        excess = largest(after.scores - before.scores) - allowed
        if before.probabilities is None or after.probabilities is None:
            return excess
        moved = largest((after.probabilities() - before.probabilities()).T)
        return xp.where(moved <= max(allowed, PROBABILITY_TOLERANCE), excess, moved)
