"""Every promise, checked on the model that the user gets."""

from dataclasses import replace
from typing import Any

import numpy as np

from skboost._llboost.constraints.base import Outputs
from skboost._llboost.constraints.findings import Findings, check_outputs
from skboost._llboost.fit.conflicts import lost_to_rounding
from skboost._llboost.fit.job import Job, allowed_rounding
from skboost._llboost.fit.solve import Patch, Solver
from skboost._llboost.heads.base import Step

MAX_CHECKED_ROWS = 200


def verify(solver: Solver, model: Any, step: Step | None) -> Findings:
    """Run a patched model on the protected rows, and on those that had to be fixed."""
    job, head = solver.job, solver.job.head
    findings = head.protected.compare(
        head, model, step, job.link, solver.promises, job.backend
    )
    if step is not None and not findings.broken:
        _check_scores(job, model, step)
        X = head.protected.sample.X
        if (after := head.other_reading(model, X)) is not None:
            readings = head.other_reading(head.model, X), after
            old, new = (Outputs(head.predictions(each)) for each in readings)  # type: ignore[arg-type]
            other = check_outputs([(old, new)], job.link, solver.promises)
            findings = replace(
                findings, broken=Findings.merge([findings, other]).broken
            )
    if job.fix is None or job.fixed is None:
        return findings
    unfixed = head.compare(model, job.fixed.sample.X, job.link, [job.fix]).broken
    return replace(findings, broken=findings.broken | unfixed)


def _check_scores(job: Job, model: Any, step: Step) -> None:
    """Raise unless the model gives new rows the scores that the solver meant.

    That catches any setting of a library under which a patch is read in another way.
    """
    head, n_rows = job.head, len(job.head.new.sample)
    rows = head.new.where(np.arange(n_rows) % -(-n_rows // MAX_CHECKED_ROWS) == 0)
    old, meant = (head.predictions(head.scores(rows, each)) for each in (None, step))
    real = np.hstack([each.scores for each in head.outputs(model, rows.sample.X)])
    if len(head.objective.levels) > 1:  # the model may put quantiles in order
        real, meant = np.sort(real, axis=0), np.sort(meant, axis=0)
    allowed = allowed_rounding(head) + 1e-3 * np.abs(meant - old).max()
    if not (error := np.abs(real - meant).max()) <= allowed:
        raise ValueError(
            "The patched model's outputs for the new rows are off by up to "
            f"{error:.3g} from those that were fitted, so it reads the patch in "
            "another way. Switch off any setting that changes how it predicts, or give "
            "kernel='laplacian', which leaves the model as it is."
        )


def unchanged(solver: Solver, patch: Patch) -> Patch:
    """Give the step up for a copy of the user's model, which is verified too."""
    job, model = solver.job, solver.job.head.patched(None)
    findings = verify(solver, model, None)
    if set(findings.broken) - {type(job.fix)}:
        raise ValueError(
            "A copy of the model gives the protected rows other outputs than the model "
            f"itself, by up to {findings.drift:.3g}, so nothing can be guaranteed. "
            "Switch off whatever is random in its transformers or layers."
        )
    if findings.broken:
        raise lost_to_rounding(job, findings, patch.rejected)
    return replace(patch, step=None, model=model, findings=findings)
