"""Finding the stored rows whose labels a step changes, for half of what a check costs.

A check scores every row twice. But a row with a wide lead will keep it, so this scores
only the others again. It may miss a row, and the check then finds it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.stored import Blocks, Stored
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.constraints.labels import KeepLabels

# With fewer outputs, reading a row costs as much as scoring it.
MANY_OUTPUTS = 32
# So many rows show how far a step can cut a lead.
N_TRIED = 2000


def screen(
    stored: Stored,
    sample: HostArray,
    weights: HostArray,
    step: HostArray,
    promises: Sequence[Constraint],
    backend: Backend,
) -> Findings:
    """Return what ``step`` probably breaks; nothing, if a check would be as cheap."""
    labels = promises[0] if len(promises) == 1 else None
    pays = len(weights) >= MANY_OUTPUTS and backend.name == "cpu"
    if not (pays and isinstance(labels, KeepLabels)):
        return Findings(0.0, 0, {})
    weights, step = weights.astype(sample.dtype), step.astype(sample.dtype)
    change = _scores(sample[:: -(-len(sample) // N_TRIED)], step)
    cuts = change.max(axis=0, initial=0) - change.min(axis=0, initial=0)
    wide = labels.margin + float(np.quantile(cuts, 0.99))
    read = partial(_check_narrow_leads, weights, step, wide, labels)
    return stored.reduce(read, Findings.merge, backend, "search")


def _check_narrow_leads(
    weights: HostArray,
    step: HostArray,
    wide: float,
    labels: KeepLabels,
    blocks: Blocks,
    backend: Backend,
) -> Findings:
    link, parts = labels.link, [Findings(0.0, 0, {})]
    for rows, block in blocks:
        X = np.asarray(backend.fetch(block), weights.dtype)
        with np.errstate(invalid="ignore"):  # the check reports NaN
            scores = _scores(X, weights)
            leads = link.leads(scores, link.decide(scores), np).min(axis=0)
        if len(close := np.flatnonzero(leads < wide)):
            before = scores.T[close].T
            pair = Outputs(before), Outputs(before + _scores(X[close], step))
            parts.append(check_outputs([pair], link, [labels]).at(rows.start + close))
    return Findings.merge(parts)


def _scores(X: HostArray, weights: HostArray) -> HostArray:
    scores = X @ weights[:, : X.shape[1]].T
    scores += weights[:, X.shape[1] :].sum(axis=1)
    return scores.T
