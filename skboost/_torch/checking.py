"""Every promise, checked by running the patched copy on the user's data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skboost._llboost.core.constraints import (
    Constraint,
    Findings,
    Outputs,
    check_outputs,
    largest,
)
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.models.torch_layer import are_close
from skboost._torch.reading import LayerRows
from skboost._torch.request import Request, Stored
from skboost._torch.samples import Samples
from skboost._torch.targets import read_targets
from skboost._utils.backend import HostArray
from skboost._utils.rates import moved_rows


def verify(request: Request, promises: Sequence[Constraint]) -> Findings:
    """Run the copy on the protected samples, and on those that had to be fixed."""
    copy, link = request.copy, request.link
    pairs = (pair[1:] for pair in _compared(request, request.protected, "protected"))
    findings = check_outputs(pairs, link, promises)
    if not request.fixed.any():
        return findings
    rows = copy.gather(request.new_data, "new")  # a stream may give another order now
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


def check_new_rows(request: Request, fitted: Any) -> None:
    """Raise unless the copy gives the new rows the scores that the solver meant.

    Those are the fitted booster's scores on the original's features.
    """
    stored = Stored(request.new_data, request.new.features, request.new.samples)
    for old, new in _read_both(request, stored, "new"):
        meant = old.features @ fitted.coef_.T + fitted.intercept_
        # This leaves room for rounding the weights, and for a GPU's faster products.
        if not are_close(new.scores, meant, max(8 * request.copy.last.eps, 0.005)):
            raise ValueError(
                "The patched copy does not give the new samples the scores that the "
                "solver meant. Either the step is too large for the model's precision: "
                "give a smaller gamma, or use float32. Or the model uses its last "
                "layer in another way for some samples: give that its own weights."
            )


def count_changes(request: Request) -> tuple[int, int]:
    """Return how many samples of the holdout the copy changes, and their number.

    Tokens of one text are not independent, so a text changes if any of them does.
    """
    assert request.holdout is not None
    changed, owners = changed_rows(request, request.booster.max_drift)
    counted = request.holdout.counted
    return len(np.unique(owners[changed & counted])), len(np.unique(owners[counted]))


def changed_rows(request: Request, limit: float | None) -> tuple[HostArray, HostArray]:
    """Mark the holdout's rows that get another label, or a value beyond ``limit``.

    Return too the sample of each row.
    """
    assert request.holdout is not None
    link, parts = request.link, []
    for samples, *pair in _compared(request, request.holdout, "holdout"):
        if isinstance(link, DecisionLink):
            rows = (
                link.decide(o.scores) if o.labels is None else o.labels for o in pair
            )
        else:
            rows = (o.scores for o in pair)
        parts.append((samples, *(each.T for each in rows)))
    owners, old, new = map(np.concatenate, zip(*parts, strict=True))
    if isinstance(link, DecisionLink):
        return (old != new).any(axis=1), owners
    return largest((new - old).T) > limit if limit else moved_rows(old, new), owners


def _compared(
    request: Request, stored: Stored, purpose: str
) -> Iterator[tuple[HostArray, Outputs, Outputs]]:
    """Yield for each batch its rows' samples, and the old and the new outputs."""
    link, n_samples = request.link, 0
    for old, new in _read_both(request, stored, purpose):
        before, after = old.scores.T, new.scores.T
        samples, n_samples = n_samples + new.samples, n_samples + new.n_samples
        if not len(samples):
            continue
        if len(before) == len(after):
            yield samples, Outputs(before), Outputs(after)
            continue
        assert isinstance(link, DecisionLink)  # it grew: compare the old classes
        before = np.vstack([-before, before]) / 2 if len(before) == 1 else before
        was, now = link.decide(before), link.decide(after)
        yield samples, Outputs(before, was), Outputs(after[: len(before)], now)


def _read_both(
    request: Request, stored: Stored, purpose: str
) -> Iterator[tuple[LayerRows, LayerRows]]:
    """Yield each batch's rows in the original and in the copy.

    The original runs again, unless its stored features are known to be this batch's:
    they equal the copy's, or the samples are numbered. It is never taken on trust
    that the copy's features are still the original's.
    """
    original, labelled, n_rows = request.original, purpose == "new", 0
    kept = stored.features if len(stored.owners) else np.zeros(0)  # not of a summary
    for batch in original.batches(stored.data, purpose):
        new = request.copy.read(batch, purpose, labelled=labelled)
        old = kept[n_rows : (n_rows := n_rows + len(new.features))]
        if isinstance(stored.data, Samples) or np.array_equal(old, new.features):
            yield replace(new, features=old, scores=original.last.scores(old).T), new
        else:
            yield original.read(batch, purpose, labelled=labelled), new
