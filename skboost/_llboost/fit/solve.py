"""What the loop asks of a solver, and the one result that passes between them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from skboost._llboost.arrays.backend import Backend, cpu_backend
from skboost._llboost.constraints.base import Constraint
from skboost._llboost.constraints.findings import Findings
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.guarantee import Guarantee
from skboost._llboost.fit.job import Job
from skboost._llboost.heads.base import Head, Step
from skboost._llboost.solvers.convex.selection import Evidence


@dataclass(frozen=True)
class Patch:
    """A step, or None for the model as it was, and all that is known of it so far.

    Attributes
    ----------
    learned : step or None
        What was learned from the new rows, before any were fixed.
    reason : str
        Why there is no step, if there is none.
    gamma : float
        The limit on the step's norm that was chosen, if that is not the norm itself.
    trials : sequence of tuple
        The rows of ``search_results_``, which may stop short.
    evidence : Evidence or None
        What held-out new rows said, if they were asked.
    model, findings : estimator and Findings
        The model that the user gets and what it does, once it has been verified.
    rejected : Findings or None
        What a step did that had to be given up.
    """

    step: Step | None = None
    reason: str = "no_gain"
    gamma: float = 0.0
    trials: Sequence[tuple[float, ...]] = ()
    n_iter: int = 0
    evidence: Evidence | None = None
    model: Any = None
    findings: Findings = Findings(0.0, 0, {})  # noqa: RUF009
    rejected: Findings | None = None
    learned: Step | None = None

    @property
    def status(self) -> str:
        """The estimator's ``status_``."""
        return self.reason if self.step is None else "boosted"


class Solver(ABC):
    """A way to search for a step. The loop calls its methods in the order below.

    Attributes
    ----------
    guarantee, promises : Guarantee and tuple of Constraint
        What it has settled on for the protected rows, and what verifies that.
    has_room : bool
        Whether any step could move a new row.
    """

    #: The options that it does not serve, each with its error's text.
    refuses: ClassVar[dict[str, str]] = {}
    #: Whether it can keep promises to rows that it sees only once they break them.
    reads_in_passes: ClassVar[bool] = False
    #: What a user could give instead, where it finds no gain.
    ways_to_gain: ClassVar[tuple[str, ...]] = ()

    guarantee: Guarantee
    promises: tuple[Constraint, ...]
    has_room = True

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    @contextmanager
    def backend(cls, head: Head, settings: Settings) -> Iterator[Backend]:
        """Open the device to compute on, unless the fit is too large for it."""
        yield cpu_backend(settings.seed)

    @abstractmethod
    def learn(self) -> Patch:
        """Return the best step for the new rows that keeps the promises, if any."""

    def fix(self, patch: Patch) -> Patch:
        """Move on until the job's fixed rows are right, or raise ``ConflictError``."""
        raise NotImplementedError

    def add(self, patch: Patch, findings: Findings) -> Patch | None:
        """Solve again with the rows that broke a promise; None if that cannot help."""
        return None

    def waypoints(self, patch: Patch) -> Iterator[Patch]:
        """Yield ever bolder patches that keep the promises, short of the final one.

        The first is the least that fixes the job's fixed rows. ``add`` applies to the
        latest.
        """
        yield Patch()

    def narrower(self, patch: Patch) -> Iterator[Patch]:
        """Yield the first waypoint's fixes again, each within less than the last."""
        yield from ()
