"""Every promise, checked by running the patched copy on the user's data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from skboost._change_rate import moved_rows
from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.base import Constraint, Outputs
from skboost._llboost.constraints.drift import largest
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.heads.torch.reading import Reader
from skboost._llboost.heads.torch.request import Request, Stored
from skboost._llboost.heads.torch.samples import Samples
from skboost._llboost.heads.torch.targets import read_targets
from skboost._llboost.links.base import DecisionLink


def verify(request: Request, copy: Reader, promises: Sequence[Constraint]) -> Findings:
    """Run the copy on the protected samples, and on those that had to be fixed."""
    link = request.link(copy.last.layer.out_features)
    pairs = (
        pair[1:] for pair in _compared(request, copy, request.protected, "protected")
    )
    findings = check_outputs(pairs, link, promises)
    if not request.fixed.any():
        return findings
    rows = copy.gather(request.new_data, "new")  # a loader may give another order now
    last, config = request.original.last, getattr(copy.model, "config", None)
    classifies = request.kind != "values"
    _, y = read_targets(
        rows.labels, last.layer.out_features, last.link, config, classifies
    )
    marked = request.fixed[rows.samples]
    scores = rows.scores[marked].T
    fix = request.fix(scores, y[marked], slack=request.rounding)
    unfixed = check_outputs([(Outputs(scores), Outputs(scores))], link, [fix]).broken
    samples = {kind: np.unique(rows.samples[marked][i]) for kind, i in unfixed.items()}
    return replace(findings, broken=findings.broken | samples)


def count_changes(request: Request, copy: Reader) -> tuple[int, int]:
    """Return how many samples of the holdout the copy changes, and their number.

    Tokens of one text are not independent, so a text changes if any of them does.
    """
    assert request.holdout is not None
    link, limit = request.link(copy.last.layer.out_features), request.booster.max_drift
    parts = []
    for samples, *pair in _compared(request, copy, request.holdout, "holdout"):
        if isinstance(link, DecisionLink):
            rows = (
                link.decide(o.scores) if o.labels is None else o.labels for o in pair
            )
        else:
            rows = (o.scores for o in pair)
        parts.append((samples, *(each.T for each in rows)))
    owners, old, new = map(np.concatenate, zip(*parts, strict=True))
    if isinstance(link, DecisionLink):
        changed = (old != new).any(axis=1)
    else:
        changed = largest((new - old).T) > limit if limit else moved_rows(old, new)
    return len(np.unique(owners[changed])), len(np.unique(owners))


def _compared(
    request: Request, copy: Reader, stored: Stored, purpose: str
) -> Iterator[tuple[HostArray, Outputs, Outputs]]:
    """Yield for each batch its rows' samples, and the old and the new outputs."""
    original, n_rows, n_samples = request.original, 0, 0
    link = request.link(copy.last.layer.out_features)
    for batch in copy.batches(stored.data, purpose):
        rows = copy.read(batch, purpose)
        # Only where the layers below have changed are the old features any others.
        features = rows.features
        if isinstance(stored.data, Samples):
            features = stored.features[n_rows : (n_rows := n_rows + len(features))]
        before, after = original.last.scores(features), rows.scores.T
        samples, n_samples = n_samples + rows.samples, n_samples + rows.n_samples
        if not len(samples):
            continue
        if len(before) == len(after):
            yield samples, Outputs(before), Outputs(after)
            continue
        assert isinstance(link, DecisionLink)  # it grew: compare the old classes
        before = np.vstack([-before, before]) / 2 if len(before) == 1 else before
        old, new = link.decide(before), link.decide(after)
        yield samples, Outputs(before, old), Outputs(after[: len(before)], new)
