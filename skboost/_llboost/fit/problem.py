"""A head of weights, its rows and a guarantee, as the arrays that a search takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.devices import choose_device, open_backend
from skboost._llboost.arrays.units import Units
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.coordinates import Coordinates, Reduction
from skboost._llboost.fit.guarantee import Guarantee, choose_guarantee
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.memory import Cost
from skboost._llboost.fit.solve import Solver
from skboost._llboost.heads.base import Head, WeightsHead
from skboost._llboost.solvers.problem import NewRows, PricedRows, Problem
from skboost._llboost.subspace.directions import empty_subspace


class WeightsSolver(Solver):
    """Poses a ``problem`` in the ``coordinates`` of what is left to search."""

    #: Whether it works by gradients, and not by draws.
    is_convex: ClassVar[bool]

    def __init__(self, job: Job, units: Units | None = None) -> None:
        super().__init__(job)
        assert isinstance(job.head, WeightsHead)
        self.head, settings = job.head, job.settings
        self._pose(choose_guarantee(self.head, settings, units, job.backend))
        if not self.has_room and self._may_keep_labels():
            self._keep_labels()

    @classmethod
    @contextmanager
    def backend(cls, head: Head, settings: Settings) -> Iterator[Backend]:
        assert isinstance(head, WeightsHead)
        cost = Cost.foresee(head, settings, convex=cls.is_convex)
        device = choose_device(settings.device, settings.data_gpu, cost.flops)
        with open_backend(device, settings.seed) as backend:
            cost.check_fits(backend)
            yield backend

    def _may_keep_labels(self) -> bool:
        """Tell whether outputs are kept only because ``preserve="auto"`` saw room."""
        settings = self.job.settings
        automatic = settings.preserve == "auto" and settings.rank is None
        return automatic and self.guarantee.keeps_outputs

    def _keep_labels(self) -> None:
        old = self.guarantee
        self._pose(Guarantee(False, True, None, old.units, old.spectrum))

    def _protected(self) -> PricedRows | None:
        """Return the protected rows, as the head has them, if the search needs them."""
        raise NotImplementedError

    def _reduce(self, reduction: Reduction, protected: PricedRows) -> Coordinates:
        """Choose the coordinates for a problem with these protected rows."""
        return reduction.span()

    def _pose(self, guarantee: Guarantee) -> None:
        job, head, new = self.job, self.head, self.job.new
        self.guarantee = guarantee
        self.promises = guarantee.promises(job, margin=self.is_convex)
        protected = None if guarantee.keeps_outputs else self._protected()

        matrices: dict[str, Any] = {"new": new.given.matrix[new.rows]}
        if job.fixed is not None:
            matrices["fixed"] = job.fixed.matrix
        if protected is not None:
            matrices["protected"] = protected.features.matrix
        held = guarantee.held or empty_subspace(head.weights.shape[1], job.backend)
        reduction = Reduction(
            matrices,
            held,
            head.has_intercept,
            guarantee.units,
            job.backend,
            not self.is_convex,
        )
        if protected is None:
            self.coordinates = reduction.span()
        else:
            self.coordinates = self._reduce(reduction, protected)
            features = self.coordinates.features["protected"]
            protected = replace(protected, features=features)
        self.has_room = self.coordinates.size > 0

        targets = job.link.targets(new.y, head.n_outputs)
        features = self.coordinates.features["new"]
        learned = NewRows(features, new.scores, targets, new.weights, new.copies)
        self.problem = Problem(job.link, learned, protected)


def within(step: HostArray, gamma: float) -> HostArray:
    """Return the step, shortened if rounding has made it longer than ``gamma``."""
    norm = np.linalg.norm(step)
    return step * (gamma / norm) if norm > gamma else step
