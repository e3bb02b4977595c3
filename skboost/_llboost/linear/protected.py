"""Protected rows that are too many to hold, or of which there is only a summary.

``StoredRows`` gives a solver a sample, and reads all the rows in passes: one for their
Gram matrix, and one for each check. Before a check, ``screen`` scores again only the
rows whose lead is narrow, at half the cost. It may miss a row, which the check then
finds. ``SummarisedRows`` bounds the drift that it cannot measure. ``head`` makes both.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, islice, starmap
from typing import Any, Self

import numpy as np
from array_api_compat import is_dask_array

from skboost._llboost.core.constraints import (
    NEAR_EXTRA,
    Constraint,
    Findings,
    KeepLabels,
    KeepOutputs,
    Outputs,
    check_outputs,
)
from skboost._llboost.core.head import Head, Sample, Step
from skboost._llboost.core.links import Link
from skboost._llboost.linear.adapters import LinearAdapter, as_matrix
from skboost._llboost.linear.feature_subspace import FeatureSubspace
from skboost._llboost.linear.problem import ProtectedFeatures, WeightsHead
from skboost._llboost.linear.summary import rows_with_gram, summarise
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import Blocks, RowSource, affine_scores, fetch_rows
from skboost._utils.containers import every_nth, precision_of
from skboost._utils.design_matrix import gram_with_ones

# Where the divergence is not quadratic anyway, this many rows estimate it well enough.
ROWS_PER_FEATURE, MIN_GRAM_ROWS = 32, 50_000

# With fewer outputs, reading a row costs as much as scoring it.
MANY_OUTPUTS = 32
# So many rows show how far a step can cut a lead.
N_TRIED = 2000


@dataclass(frozen=True)
class HeadPair:
    """Two heads, in a form that can be sent to a worker.

    scikit-learn runs on the host alone. So on a device each head's ``weights``, its
    coef and intercept, stand in for it, if it predicts from nothing else.
    """

    heads: tuple[LinearAdapter, LinearAdapter]
    weights: list[tuple[HostArray, HostArray]] | None

    def outputs(
        self, blocks: Iterable[Any], backend: Backend
    ) -> Iterator[tuple[Outputs, Outputs]]:
        """Yield the outputs before and after."""
        if backend.name == "cpu" or self.weights is None:
            runs = [h.margins if self.weights else h.outputs for h in self.heads]
            for block in map(backend.fetch, blocks):
                yield from zip(*(run(block) for run in runs), strict=True)
            return
        own = self.weights[0][0].dtype.name
        maps = [[backend.asarray(part, own) for part in each] for each in self.weights]
        for block in blocks:
            single = backend.float_type(block) == "float32"
            rows = backend.asarray(block, own if single else "float64")
            old, new = (backend.asarray(w @ rows.T + bias[:, None]) for w, bias in maps)
            yield Outputs(old), Outputs(new)


@dataclass(frozen=True)
class StoredRows(ProtectedFeatures):
    """A sample of the ``stored`` rows, which are read in passes.

    ``weights`` are the head's. ``pair`` takes a patched model and its step, and gives
    it beside the old one if both take the stored features, or else None.
    """

    stored: RowSource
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

    def gram_factor(self, link: Link, backend: Backend) -> tuple[Any, HostArray]:
        """Compress the protected rows into a curvature-weighted Gram factor."""
        enough = max(MIN_GRAM_ROWS, ROWS_PER_FEATURE * self.matrix.shape[1])
        step = max(1, self.n_rows // enough) if link.needs_rows else 1
        read = partial(_gram, self.weights, link, self.stored.weights, step)
        add = partial(reduce, np.add)
        gram = step * self.stored.reduce(read, add, backend, "summary")
        if not np.isfinite(gram).all():
            raise ValueError(
                "A protected row contains NaN, infinity or a value too large to "
                "square. Drop or impute such rows."
            )
        return rows_with_gram(gram)

    def screen(
        self, step: Step, promises: Sequence[Constraint], backend: Backend
    ) -> Findings:
        """Return what ``step`` probably breaks; nothing, if a check is as cheap."""
        labels = promises[0] if len(promises) == 1 else None
        pays = len(self.weights) >= MANY_OUTPUTS and backend.name == "cpu"
        if not (pays and isinstance(labels, KeepLabels)):
            return super().screen(step, promises, backend)
        sample, link = self.matrix, labels.link
        weights, step = self.weights.astype(sample.dtype), step.astype(sample.dtype)
        change = affine_scores(sample[every_nth(len(sample), N_TRIED)], step)
        cuts = change.max(axis=1, initial=0) - change.min(axis=1, initial=0)
        wide = labels.margin + float(np.quantile(cuts, 0.99))

        def check_narrow_leads(blocks: Blocks, worker: Backend) -> Findings:
            parts = [Findings(0.0, 0, {})]
            for rows, block in blocks:
                X = np.asarray(worker.fetch(block), weights.dtype)
                with np.errstate(invalid="ignore"):  # the check reports NaN
                    scores = affine_scores(X, weights).T
                    leads = link.leads(scores, link.decide(scores), np).min(axis=0)
                if len(close := np.flatnonzero(leads < wide)):
                    old = scores.T[close].T
                    pair = Outputs(old), Outputs(old + affine_scores(X[close], step).T)
                    found = check_outputs([pair], link, [labels])
                    parts.append(found.at(rows.start + close))
            return Findings.merge(parts)

        return self.stored.reduce(check_narrow_leads, Findings.merge, backend, "search")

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

        def check(blocks: Blocks, worker: Backend) -> Findings:
            rows, first = next(blocks)
            pairs = pair.outputs(chain([first], (each for _, each in blocks)), worker)
            with np.errstate(invalid="ignore"):  # NaN is reported below
                return check_outputs(pairs, link, promises, rows.start)

        findings = self.stored.reduce(check, Findings.merge, backend, "check")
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


@dataclass(frozen=True)
class SummarisedRows(ProtectedFeatures):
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
        changes = affine_scores(summary.rows, step)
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


def _gram(
    weights: HostArray,
    link: Link,
    row_weights: HostArray | None,
    step: int,
    blocks: Blocks,
    backend: Backend,
) -> HostArray:
    """Return the Gram matrix of every ``step``-th row, with a last column of ones.

    A row is weighted by the link's curvature at the scores that ``weights`` give it.
    """
    xp, head, gram = backend.xp, backend.asarray(weights), backend.zeros()

    def sample(rows: slice, block: Array) -> tuple[Array, Array]:
        first = min(-rows.start % step, block.shape[0])
        shares = np.ones(block.shape[0]) if row_weights is None else row_weights[rows]
        taken = block[first::step, :], shares[first::step]
        return backend.asarray(taken[0]), backend.asarray(taken[1])

    # With few rows at a time, adding to the matrix would cost more than the product.
    samples = starmap(sample, blocks)
    while some := list(islice(samples, step)):
        X, shares = map(xp.concat, zip(*some, strict=True))
        with np.errstate(over="ignore", invalid="ignore"):
            if link.needs_rows:
                intercepts = xp.sum(head[:, X.shape[1] :], axis=1, keepdims=True)
                scores = head[:, : X.shape[1]] @ X.T + intercepts
                shares = shares * link.curvature(scores, xp) / link.drift_curvature
            gram = gram + gram_with_ones(X, shares, backend)
    return backend.to_host(gram)
