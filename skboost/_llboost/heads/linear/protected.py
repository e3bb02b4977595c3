"""Protected rows of a linear head that are too many to hold, or only a summary."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
from array_api_compat import is_dask_array

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.rows import precision_of
from skboost._llboost.arrays.stored import Blocks, Stored, fetch_rows
from skboost._llboost.constraints.base import Constraint
from skboost._llboost.constraints.findings import NEAR_EXTRA, Findings, check_outputs
from skboost._llboost.constraints.labels import KeepLabels
from skboost._llboost.constraints.outputs import KeepOutputs
from skboost._llboost.data.samples import Sample
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads.base import Head, ProtectedRows, Step, WeightsHead
from skboost._llboost.heads.linear.adapter import as_matrix
from skboost._llboost.heads.linear.blocks import HeadPair
from skboost._llboost.links.base import Link
from skboost._llboost.solvers.screening import screen
from skboost._llboost.subspace.curvature import stand_ins
from skboost._llboost.subspace.sources import summarise


@dataclass(frozen=True)
class StoredRows(ProtectedRows):
    """A sample of the ``stored`` rows, which are read in passes.

    ``weights`` are the head's. ``pair`` takes a patched model and its step, and gives
    it beside the old one if both take the stored features, or else None.
    """

    stored: Stored
    weights: HostArray
    pair: Callable[[Any, Step | None], HeadPair | None]

    @property
    def n_rows(self) -> int:
        return self.stored.matrix.shape[0]

    def places(self, rows: HostArray) -> HostArray:
        return rows if self.stored.positions is None else self.stored.positions[rows]

    def fetch(self, rows: HostArray) -> Any:
        return as_matrix(fetch_rows(self.stored.matrix, rows))

    def nearest(self, matrix: Any) -> HostArray:
        return self.stored.nearest(matrix)

    def subspace(self, backend: Backend, *, weighted: bool) -> FeatureSubspace:
        if is_dask_array(matrix := self.stored.matrix):
            return FeatureSubspace.from_array(matrix, device=self.stored.device)
        weights = self.stored.weights if weighted else None
        return FeatureSubspace(summarise(matrix, weights, backend))

    def stand_ins(self, link: Link, backend: Backend) -> tuple[Any, HostArray]:
        return stand_ins(self.stored, self.weights, link, backend)

    def screen(
        self, step: Step, promises: Sequence[Constraint], backend: Backend
    ) -> Findings:
        return screen(self.stored, self.matrix, self.weights, step, promises, backend)

    def compare(
        self,
        head: Head,
        model: Any,
        step: Step | None,
        link: Link,
        promises: Sequence[Constraint],
        backend: Backend,
    ) -> Findings:
        if (pair := self.pair(model, step)) is None:
            return head.compare(model, self.stored.given, link, promises)
        read = partial(_check_blocks, pair, link, promises)
        findings = self.stored.reduce(read, Findings.merge, backend, "check")
        if math.isnan(findings.drift):
            raise ValueError(
                "A protected row contains NaN or infinity. Drop or impute such rows."
            )
        many_broken = sum(map(len, findings.broken.values())) > NEAR_EXTRA
        if many_broken or pair.weights is None or not promises:
            return findings
        # That pass saw margins. The model's own methods have the last word on these.
        close = findings.nearest.rows
        real = head.compare(model, self.fetch(close), link, promises)
        labels_kept = any(isinstance(p, KeepLabels) for p in promises)
        return replace(
            findings,
            drift=max(findings.drift, real.drift),
            broken={kind: close[rows] for kind, rows in real.broken.items()},
            n_flips=real.n_flips if labels_kept else findings.n_flips,
        )


def _check_blocks(
    pair: HeadPair,
    link: Link,
    promises: Sequence[Constraint],
    blocks: Blocks,
    backend: Backend,
) -> Findings:
    blocks = iter(blocks)
    rows, block = next(blocks)
    pairs = pair.outputs(chain([block], (each for _, each in blocks)), backend)
    with np.errstate(invalid="ignore"):  # the caller reports NaN
        return check_outputs(pairs, link, promises, rows.start)


@dataclass(frozen=True)
class SummarisedRows(ProtectedRows):
    """The weighted rows that stand for the real ones in a ``given`` summary."""

    given: FeatureSubspace
    has_rows = False

    @classmethod
    def of(cls, subspace: FeatureSubspace) -> Self:
        """Take its rows, in the precision of the real ones."""
        summary = subspace._summary
        single = summary.precision > precision_of(float)
        rows = summary.rows.astype(np.float32 if single else np.float64, copy=False)
        return cls(Sample(rows, None, summary.weights), rows, rows, subspace)

    def subspace(self, backend: Backend, *, weighted: bool) -> FeatureSubspace:
        return self.given

    def compare(
        self,
        head: Head,
        model: Any,
        step: Step | None,
        link: Link,
        promises: Sequence[Constraint],
        backend: Backend,
    ) -> Findings:
        findings = super().compare(head, model, step, link, promises, backend)
        if step is None:
            return replace(findings, drift=0.0, n_flips=0)
        assert isinstance(head, WeightsHead)
        exact = any(isinstance(promise, KeepOutputs) for promise in promises)
        drift = self._bound_drift(head, step)
        return replace(findings, drift=drift, n_flips=0 if exact else None)

    def _bound_drift(self, head: WeightsHead, step: HostArray) -> float:
        """Bound the change of any output of the real rows.

        One row moves no more than all of them together, in the root of the sum of
        squares. Nor does it move more than its length times that of the step.
        """
        summary = self.given._summary
        width = summary.rows.shape[1]
        changes = summary.rows @ step[:, :width].T + step[:, width:].sum(axis=1)
        # Float32 products leave a summary's least energies uncertain by a few percent.
        together = 1.05 * np.sqrt(summary.weights @ changes**2)

        def reach(weights: HostArray) -> HostArray:
            lengths = np.linalg.norm(weights[:, :width], axis=1)
            return summary.radius * lengths + np.abs(weights[:, width:]).sum(axis=1)

        # The summary is only as exact as its rows, and both heads round their sums.
        lost = 4 * summary.precision * math.sqrt(summary.n_samples) * reach(step)
        eps = max(summary.precision, head.precision)
        rounding = 16 * eps * (reach(head.weights) + reach(step))
        return float(np.max(np.minimum(together + lost, reach(step)) + rounding))
